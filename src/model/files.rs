//! Which files a stage gets, and under which names. A sample's name is chosen by whoever wrote the malware.

use super::digest::sha256;
use super::disks::ACCOUNT;
use crate::api::files::{File, Input};
use crate::api::job::{AnalysisJobSpec, Sample, Stage, StageStatus};

pub const SAMPLE: &str = "$(SAMPLE)";
pub const STREAMS: [&str; 2] = ["stdout", "stderr"];
pub const SCREENSHOTS: &str = "screenshots";
/// The output that is the report, in a stage that has `disks`.
pub const REPORT: &str = "report";

/// The longest file name. Joliet allows 64 characters, and a few are reserved for making a name unique.
const LONGEST_NAME: usize = 56;

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Text(String),
    /// A file in the file store, named by its SHA-256.
    Stored(String),
}

impl Content {
    pub fn sha256(&self) -> String {
        match self {
            Self::Text(text) => sha256(text),
            Self::Stored(sha256) => sha256.clone(),
        }
    }
}

/// Returns a name with the same extension that is a plain file name on every system, and a plain word in every shell.
pub fn safe_name(hostile: &str) -> String {
    let last_part = hostile.rsplit(['/', '\\']).next().unwrap_or_default();
    let is_plain = |c: char| (c.is_alphanumeric() && c.len_utf16() == 1) || "._-".contains(c);
    let plain: String =
        last_part.trim_end_matches(['.', ' ']).chars().map(|c| if is_plain(c) { c } else { '_' }).collect();
    let (stem, extension) = match plain.rsplit_once('.') {
        Some((stem, extension)) if extension.chars().count() <= 16 => (stem, format!(".{extension}")),
        _ => (&*plain, String::new()),
    };
    let stem: String = stem.chars().take(LONGEST_NAME - extension.chars().count()).collect();
    match format!("{}{extension}", stem.trim_end_matches('.')) {
        name if name.is_empty() => "sample".into(),
        name if name.starts_with(['.', '-']) || is_device(&name) => format!("_{name}"),
        name => name,
    }
}

/// Returns whether Windows takes the name for a device, which it does whatever the extension.
pub fn is_device(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default().to_uppercase();
    let port = stem.strip_prefix("COM").or(stem.strip_prefix("LPT"));
    ["CON", "PRN", "AUX", "NUL"].contains(&&*stem)
        || port.is_some_and(|n| n.chars().count() == 1 && n.starts_with(char::is_numeric))
}

/// Returns each command that the stage runs, as its words.
pub fn commands(stage: &Stage) -> Vec<&[String]> {
    let around = stage.detonate.iter().flat_map(|detonate| detonate.before.iter().chain(&detonate.after));
    let main =
        stage.exec.iter().map(|exec| &exec.command).chain(stage.detonate.iter().map(|detonate| &detonate.command));
    let of_gateway = stage.gateway.iter().flat_map(|gateway| [&gateway.start, &gateway.stop]);
    main.chain(around.map(|words| &words.0)).chain(of_gateway).map(Vec::as_slice).collect()
}

/// Returns the sample's file name, if the stage has it as an input. It can pass for none of the stage's files or programs.
pub fn sample_name(sample: Option<&Sample>, stage: &Stage) -> Option<String> {
    if let Some(chosen) = &stage.all_inputs().find(|input| input.sample)?.name {
        return Some(chosen.clone());
    }
    let inputs = stage.inputs.iter().filter_map(|input| input.name.clone());
    let inputs = inputs.chain(stage.disks.first().map(|_| ACCOUNT.into()));
    let paths = stage.outputs.iter().map(|output| &output.path);
    let outputs = paths.filter_map(|path| path.split(['/', '\\']).find(|part| *part != ".").map(Into::into));
    // Windows looks for a program in the current folder first.
    let program = commands(stage).into_iter().filter_map(|words| words.first());
    let programs =
        program.flat_map(|program| ["", ".exe", ".com", ".bat", ".cmd"].map(|end| format!("{program}{end}")));
    let taken: Vec<String> = inputs.chain(outputs).chain(programs).map(|name| name.to_lowercase()).collect();
    let name = safe_name(sample?.name.as_deref().unwrap_or_default());
    let alternatives = (1..).map(|number| format!("{number}_{name}"));
    std::iter::once(name.clone()).chain(alternatives).find(|name| !taken.contains(&name.to_lowercase()))
}

/// Returns an input's content, if it is known. `earlier` gives the files of an earlier stage, by the stage's name.
pub fn content(sample: Option<&Sample>, input: &Input, earlier: impl Fn(&str) -> Vec<File>) -> Option<Content> {
    if let Some((stage, output)) = input.from.as_ref().and_then(|from| from.split_once('/')) {
        return earlier(stage).into_iter().find(|file| file.name == output).map(|file| Content::Stored(file.sha256));
    }
    let sha256 = if input.sample { sample?.sha256.as_ref() } else { input.sha256.as_ref() };
    sha256.map(|sha256| Content::Stored(sha256.to_lowercase())).or(input.text.clone().map(Content::Text))
}

/// Returns each input's file name and content.
pub fn inputs(spec: &AnalysisJobSpec, stage: &Stage, earlier: impl Fn(&str) -> Vec<File>) -> Vec<(String, Content)> {
    let sample = spec.sample.as_ref();
    let named = |input: &Input| {
        Some((input.name.clone().or_else(|| sample_name(sample, stage))?, content(sample, input, &earlier)?))
    };
    stage.all_inputs().filter_map(named).collect()
}

/// Returns the hashes of the stored files that these stages get, as far as they are known.
pub fn stored_inputs(spec: &AnalysisJobSpec, stages: &[Stage], earlier: impl Fn(&str) -> Vec<File>) -> Vec<String> {
    let stages = Vec::from_iter(stages.iter().flat_map(Stage::and_gateway));
    let inputs = stages.iter().flat_map(|stage| stage.all_inputs());
    let stored = inputs.filter_map(|input| match content(spec.sample.as_ref(), input, &earlier)? {
        Content::Stored(sha256) => Some(sha256),
        Content::Text(_) => None,
    });
    std::collections::BTreeSet::from_iter(stored).into_iter().collect()
}

pub fn needs_file_store(stage: &Stage) -> bool {
    stage.and_gateway().any(|stage| {
        !stage.outputs.is_empty() || stage.screenshots.is_some() || stage.all_inputs().any(|input| input.text.is_none())
    })
}

/// Returns a sentence for each of a stage's outputs that is missing, cut or incomplete. Each begins with the output's name.
/// A failure of `detonate.after` is among them, since those commands finish outputs.
pub fn gaps(stage: &StageStatus) -> Vec<String> {
    let missing = stage.missing_files.iter().map(|file| format!("{} is missing: {}", file.name, file.message));
    let partial =
        stage.files.iter().filter(|file| file.truncated).map(|File { name, incomplete, .. }| match incomplete {
            Some(why) => format!("{name} is incomplete: {why}"),
            None => format!("{name} was cut at its limit"),
        });
    missing
        .chain(partial)
        .chain(stage.after_message.iter().map(|why| format!("after did not succeed: {why}")))
        .collect()
}

pub fn with_sample(words: &[String], path: &str) -> Vec<String> {
    words.iter().map(|word| word.replace(SAMPLE, path)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_hostile_name_becomes_a_plain_one_with_the_same_extension() {
        let long = format!("{}.exe", "я".repeat(300));
        for (hostile, safe) in [
            ("../../a b;$(x).exe", "a_b___x_.exe"),
            (r"C:\Users\x\CON.exe", "_CON.exe"),
            ("com¹.tar.gz", "_com¹.tar.gz"),
            ("счёт.pdf.exe", "счёт.pdf.exe"),
            ("\u{202e}gpj.exe. ", "_gpj.exe"),
            ("a.exe:stream", "a.exe_stream"),
            ("-rf", "_-rf"),
            (".sandpool", "_.sandpool"),
            ("..", "sample"),
            ("😀\n", "__"),
            (&long, &format!("{}.exe", "я".repeat(52))),
        ] {
            assert_eq!(safe_name(hostile), safe);
        }
    }

    #[test]
    fn a_sample_cannot_take_the_name_of_a_script_a_report_or_a_program() {
        let stage = json!({
            "name": "a", "pool": "p", "exec": {"command": ["python"]},
            "inputs": [{"sample": true}, {"name": "triage.py", "text": ""}], "outputs": [{"name": "r", "path": "./report.json"}],
        });
        let stage: Stage = serde_json::from_value(stage).unwrap();
        for (given, name) in
            [("TRIAGE.py", "1_TRIAGE.py"), ("report.json", "1_report.json"), ("python.exe", "1_python.exe"), ("a", "a")]
        {
            assert_eq!(sample_name(Some(&Sample { name: Some(given.into()), sha256: None }), &stage).unwrap(), name);
        }
    }
}
