//! The reference pages, which are generated. `scripts/reference` writes them again.

use crate::support::*;
use serde::Deserialize;

const NOTE: &str = "<!-- scripts/reference writes this page. -->";

fn check(name: &str, text: &str) {
    let path = format!("docs/reference/{name}.md");
    if std::env::var_os("WRITE_REFERENCE").is_some() {
        std::fs::write(&path, text).unwrap();
    }
    assert!(std::fs::read_to_string(&path).is_ok_and(|page| page == text), "{path} has drifted; run scripts/reference");
}

fn printed(arguments: &[&str]) -> String {
    String::from_utf8(std::process::Command::new(BINARY).args(arguments).env_clear().output().unwrap().stdout).unwrap()
}

fn cell(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ").replace('|', "\\|")
}

fn kind_of(schema: &Value) -> String {
    let bounds = schema["minimum"].as_f64().zip(schema["maximum"].as_f64());
    match (schema["enum"].as_array(), schema["type"].text()) {
        (Some(values), _) => {
            Vec::from_iter(values.iter().filter_map(Value::as_str).map(|value| format!("`{value}`"))).join(", ")
        }
        (_, "array") => format!("list of {}", kind_of(&schema["items"])),
        (_, "integer") if let Some((least, most)) = bounds => format!("{least} to {most}"),
        (_, kind) => kind.into(),
    }
}

/// Returns a table's row for each field under `schema`, at any depth.
fn field_rows(path: &str, schema: &Value) -> String {
    let row = |(name, field): (&String, &Value)| {
        let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
        let default = match &field["default"] {
            Value::Null if is_required => "required".into(),
            Value::Null | Value::Object(_) | Value::Array(_) => String::new(),
            value => format!("`{value}`"),
        };
        let (suffix, inner) = if field["type"] == "array" { ("[]", &field["items"]) } else { ("", field) };
        let (path, meaning) = (format!("{path}.{name}{suffix}"), cell(field["description"].text()));
        // These two have Kubernetes' own form.
        let deeper = if ["conditions", "namespaceSelector"].contains(&&**name) {
            String::new()
        } else {
            field_rows(&path, inner)
        };
        format!("| `{path}` | {} | {default} | {meaning} |\n{deeper}", kind_of(field))
    };
    schema["properties"].as_object().into_iter().flatten().map(row).collect()
}

#[test]
fn the_page_of_resources_has_every_field() {
    let mut page = format!(
        "{NOTE}\n# Resources\n\nEach has `apiVersion: sandpool.dev/v1alpha1`. The [glossary](../glossary.md) defines the terms.\n"
    );
    for document in serde_yaml::Deserializer::from_str(&printed(&["crds"])) {
        let spec = Value::deserialize(document).unwrap()["spec"].take();
        let (kind, schema) = (spec["names"]["kind"].text(), &spec["versions"][0]["schema"]["openAPIV3Schema"]);
        page += &format!(
            "\n## {kind}\n\n{} Its short name is `{}`.\n",
            cell(schema["description"].text()),
            spec["names"]["shortNames"][0].text()
        );
        for part in ["spec", "status"].into_iter().filter(|part| schema["properties"][part].is_object()) {
            let mut schema = schema["properties"][part].clone();
            if kind == "AnalysisProfile" {
                schema["properties"]["stages"]["items"]["properties"].take();
                schema["properties"]["stages"]["description"] = "As in an AnalysisJob.".into();
            }
            page +=
                &format!("\n| Field | Type | Default | Meaning |\n|---|---|---|---|\n{}", field_rows(part, &schema));
        }
    }
    check("resources", &page);
}

#[test]
fn the_page_of_commands_has_each_ones_help() {
    let overview = printed(&["--help"]);
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let mut page = format!(
        "{NOTE}\n# Commands\n\nThis is what `--help` prints. [The command line](../cli.md) is the guide, and the [glossary](../glossary.md) defines the terms.\n\n```text\n{overview}```\n"
    );
    let shared = regex::Regex::new(r"Cluster options:\n(.+\n)+\n?").unwrap();
    for name in listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help") {
        page += &format!("\n## {name}\n\n```text\n{}\n```\n", shared.replace(&printed(&[name, "-h"]), "").trim_end());
    }
    check("commands", &page);
}

#[test]
fn the_page_of_values_describes_each_of_the_charts() {
    let mut page = format!(
        "{NOTE}\n# The chart's values\n\n[Install](../install.md) is the guide, and the [glossary](../glossary.md) defines the terms.\n\n| Value | Default | Meaning |\n|---|---|---|\n"
    );
    let text = std::fs::read_to_string(format!("{CHART}/values.yaml")).unwrap();
    let values: Value = serde_yaml::from_str(&text).unwrap();
    let (mut path, mut comment) = (Vec::new(), Vec::new());
    for line in text.lines().filter(|line| !line.is_empty()) {
        if let Some(sentence) = line.trim().strip_prefix("# ") {
            comment.push(sentence);
            continue;
        }
        let (key, rest) = line.trim().split_once(':').unwrap();
        path.truncate((line.len() - line.trim_start().len()) / 2);
        path.push(key);
        // Kubernetes' own structures are shown whole.
        let is_whole = |key: &&str| *key == "resources" || key.ends_with("ecurityContext");
        let is_value = !rest.is_empty() || is_whole(&key);
        if !path[..path.len() - 1].iter().any(is_whole) && (is_value || !comment.is_empty()) {
            assert!(!comment.is_empty(), "{path:?} has no comment in values.yaml");
            let default =
                values.pointer(&format!("/{}", path.join("/"))).filter(|_| is_value).map(|value| format!("`{value}`"));
            page +=
                &format!("| `{}` | {} | {} |\n", path.join("."), default.unwrap_or_default(), cell(&comment.join(" ")));
        }
        comment.clear();
    }
    check("values", &page);
}

#[test]
fn each_message_that_heads_a_part_of_troubleshooting_is_in_the_program() {
    let program = String::from_utf8_lossy(&std::fs::read(BINARY).unwrap()).into_owned();
    let page = include_str!("../../docs/troubleshooting.md");
    let messages = Vec::from_iter(page.lines().filter_map(|line| line.strip_prefix("### `")?.strip_suffix('`')));
    assert!(messages.len() > 5);
    for message in messages {
        assert!(program.contains(message), "sandpool never says {message:?}");
    }
}
