//! SQL builds a stage's phases key by key. If it left out the key of an optional field, that field would silently be empty.

use regex::Regex;
use std::collections::BTreeSet;

const TYPES: &str = include_str!("../../src/store/phases.rs");
const FUNCTIONS: &str = include_str!("../../src/store/routines/phases.sql");

fn captured<'a>(pattern: &str, text: &'a str) -> BTreeSet<&'a str> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found.get(1).unwrap().as_str()).collect()
}

/// Returns the keys of the object that is returned by the function with this type's name, if there is such a function.
fn keys_built_for(type_name: &str) -> Option<BTreeSet<&'static str>> {
    let name = Regex::new(r"\B[A-Z]").unwrap().replace_all(type_name, "_$0").to_lowercase();
    let body = FUNCTIONS.split_once(&format!("FUNCTION sandpool.{name}("))?.1.split_once("END $$")?.0;
    Some(captured(r"[(,]\s*'(\w+)',", body.rsplit_once("RETURN ")?.1))
}

#[test]
fn each_field_of_a_phase_has_its_key_in_sql() {
    let renamed = Regex::new(r#"#\[serde\(rename = "(\w+)"\)\]\s+pub \w+"#).unwrap();
    let (types, mut stored_whole) = (renamed.replace_all(TYPES, "pub $1"), Vec::new());
    for found in Regex::new(r"(?s)pub struct (\w+) \{(.*?)\n\}").unwrap().captures_iter(&types) {
        let (_, [name, body]) = found.extract();
        let fields = captured(r"(?m)^    (?:pub )?(\w+):", body);
        match keys_built_for(name) {
            Some(keys) => {
                assert!(!fields.is_empty() && fields.is_subset(&keys), "{name} has {fields:?}, and SQL {keys:?}")
            }
            None => stored_whole.push(name),
        }
    }
    assert_eq!(
        stored_whole,
        ["Stopped", "Ending"],
        "give a new type a function of its name in phases.sql, or list it here"
    );
}
