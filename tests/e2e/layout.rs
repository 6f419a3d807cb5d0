//! The order in which the source's modules may import each other.

use regex::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

const LEVELS: [&[&str]; 6] = [
    &["api", "sync"],
    &["model", "wire"],
    &["store", "proxmox", "bucket", "kubernetes"],
    &["fleet", "guest", "views", "runtime", "file_store", "namespaces"],
    &["controller", "http"],
    &["cli", "ui", "server", "fuzz"],
];

type Module = Vec<String>;

fn read_modules(folder: &Path, parent: &[String], modules: &mut BTreeMap<Module, String>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let module = [parent, &[path.file_stem().unwrap().to_str().unwrap().into()]].concat();
        if path.is_dir() {
            read_modules(&path, &module, modules);
        } else if path.extension().is_some_and(|end| end == "rs") {
            let text = std::fs::read_to_string(path).unwrap();
            modules.insert(module, text.split("#[cfg(test)]\nmod tests {").next().unwrap().into());
        }
    }
}

/// The paths that a module names, with `a::{b, c}` spelt out.
fn imports(module: &[String], text: &str) -> Vec<Module> {
    let (group, mut text) = (Regex::new(r"((?:\w+::)+)\{([^{}]*)\}").unwrap(), text.to_owned());
    while group.is_match(&text) {
        let spell = |found: &regex::Captures| {
            Vec::from_iter(found[2].split(',').map(|item| format!("{}{}", &found[1], item.trim()))).join(",")
        };
        text = group.replace_all(&text, spell).into_owned();
    }
    let absolute = |path: &str| {
        let up = if path.starts_with("crate") { module.len() } else { path.matches("super::").count() };
        let rest = path.split("::").filter(|part| !["crate", "super"].contains(part));
        module[..module.len() - up].iter().cloned().chain(rest.map(Into::into)).collect()
    };
    Regex::new(r"\b(crate|super)(::\w+)+").unwrap().find_iter(&text).map(|path| absolute(path.as_str())).collect()
}

/// Each import, as an edge between two modules of one parent.
fn edges(modules: &BTreeMap<Module, String>) -> BTreeSet<(Module, Module)> {
    let mut edges = BTreeSet::new();
    for (from, text) in modules {
        for to in imports(from, text) {
            let fork = from.iter().zip(&to).position(|(a, b)| a != b);
            edges.extend(fork.map(|at| (from[..=at].to_vec(), to[..=at].to_vec())));
        }
    }
    edges.retain(|(_, to)| modules.contains_key(to));
    edges
}

fn faults(modules: &BTreeMap<Module, String>) -> Vec<String> {
    let mut edges = edges(modules);
    let level = |name: &str| LEVELS.iter().position(|level| level.contains(&name)).expect(name);
    let is_wrong = |from: &str, to: &str| level(from) < level(to) || (level(from), level(to)) == (2, 2);
    let wrong = edges.iter().filter(|(from, to)| from.len() == 1 && is_wrong(&from[0], &to[0]));
    let mut faults = Vec::from_iter(wrong.map(|(from, to)| format!("{} imports {}", from[0], to[0])));
    let is_inner = |(from, to): &(Module, Module), all: &BTreeSet<(Module, Module)>| {
        all.iter().any(|edge| edge.0 == *to) && all.iter().any(|edge| edge.1 == *from)
    };
    while let Some(end) = edges.iter().find(|edge| !is_inner(edge, &edges)).cloned() {
        edges.remove(&end);
    }
    faults.extend(edges.iter().map(|(from, to)| format!("circle: {} to {}", from.join("::"), to.join("::"))));
    faults
}

#[test]
fn imports_point_down_and_form_no_circle() {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut modules);
    assert_eq!(faults(&modules), [""; 0]);
}

#[test]
fn a_wrong_import_is_seen() {
    let sources = [
        ("store", "use crate::{model, proxmox::Client};"),
        ("proxmox", ""),
        ("fleet/a", "use super::{b::{B, C}, Fleet};"),
        ("fleet/b", "fn f() { crate::fleet::a::f() }"),
    ];
    let modules = sources.map(|(path, text)| (path.split('/').map(Into::into).collect(), text.into())).into();
    assert_eq!(
        faults(&modules),
        ["store imports proxmox", "circle: fleet::a to fleet::b", "circle: fleet::b to fleet::a"]
    );
}
