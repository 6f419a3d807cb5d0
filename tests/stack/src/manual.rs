//! The commands that the docs give, so that tests can follow them word for word.

/// Returns the blocks of shell commands under a heading of a page.
pub fn commands(page: &str, heading: &str) -> Vec<String> {
    let text = std::fs::read_to_string(format!("{}/../../{page}", env!("CARGO_MANIFEST_DIR"))).expect("no such page");
    let (_, from_heading) = text.split_once(&format!("## {heading}\n")).expect("no such heading");
    let section = from_heading.split("\n## ").next().unwrap_or_default();
    section.split("```sh\n").skip(1).filter_map(|block| Some(block.split_once("```")?.0.to_owned())).collect()
}
