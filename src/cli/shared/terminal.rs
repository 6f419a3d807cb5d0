//! Everything that the commands print goes through here, so that no guest or sample name can drive the terminal.

use crate::api::containment::Console;
pub use crate::model::text::counted;
pub use crate::model::timing::span;
use anyhow::Result;
use serde::{Serialize, Serializer};
use serde_yaml::Value;
use std::io::{IsTerminal, Write};
use std::time::Duration;

#[derive(clap::Args)]
pub struct Output {
    /// Print data instead of text
    #[arg(long, short, value_parser = ["json", "yaml"])]
    output: Option<String>,
}

impl Output {
    pub fn of(format: Option<String>) -> Self {
        Self { output: format }
    }

    pub fn is_text(&self) -> bool {
        self.output.is_none()
    }

    /// Returns the line to print between two reports.
    pub fn separator(&self) -> &'static str {
        if self.output.as_deref() == Some("yaml") { "---" } else { "" }
    }

    /// Prints `data` if a format was asked for, and otherwise the lines that `text` makes.
    pub fn print(&self, data: &impl Serialize, text: impl FnOnce() -> Vec<Line>) -> Result<()> {
        match self.output.as_deref() {
            None => print(&text()),
            Some("json") => print_data(&(serde_json::to_string_pretty(data)? + "\n")),
            Some(_) => print_data(&to_yaml(data)?),
        }
    }
}

/// Serialises `data` as YAML. Each string that `printable` would change is put in double quotes, the only place
/// where YAML reads escapes.
pub fn to_yaml(data: &impl Serialize) -> Result<String> {
    struct Quoted<'a>(&'a Value);
    impl Serialize for Quoted<'_> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            match self.0 {
                Value::String(text) if printable(text) != *text => {
                    serde_saphyr::DoubleQuoted(text).serialize(serializer)
                }
                Value::Sequence(items) => serializer.collect_seq(items.iter().map(Quoted)),
                Value::Mapping(fields) => {
                    serializer.collect_map(fields.iter().map(|(key, value)| (key, Quoted(value))))
                }
                other => other.serialize(serializer),
            }
        }
    }
    Ok(serde_saphyr::to_string(&Quoted(&serde_yaml::to_value(data)?))?)
}

/// Prints JSON, or YAML from `to_yaml`. Both formats read the escapes that `printable` adds, so the data is unchanged.
pub fn print_data(text: &str) -> Result<()> {
    Ok(text.lines().try_for_each(|line| writeln!(std::io::stdout(), "{}", printable(line)))?)
}

/// Escapes control characters, and those that reorder or break a line.
pub fn printable(text: &str) -> String {
    let needs_escape = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().map(|c| if needs_escape(c) { format!("\\u{:04x}", c as u32) } else { c.into() }).collect()
}

/// The style of a line. Each value is its ANSI SGR code.
#[derive(Clone, Copy)]
pub enum Tone {
    Plain = 0,
    Heading = 1,
    Bad = 31,
    Good = 32,
    Warning = 33,
}

pub type Line = (Tone, String);

pub fn plain(text: impl Into<String>) -> Line {
    (Tone::Plain, text.into())
}

pub fn print(lines: &[Line]) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    let colour = stdout.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    for (tone, text) in lines {
        match (*tone as u8, printable(text)) {
            (code @ 1.., text) if colour => writeln!(stdout, "\x1b[{code}m{text}\x1b[0m")?,
            (_, text) => writeln!(stdout, "{text}")?,
        }
    }
    Ok(())
}

/// Prints progress, advice or an error on stderr.
pub fn note(text: &str) {
    // With stderr closed there is nobody to tell.
    let _ = text.lines().try_for_each(|line| writeln!(std::io::stderr(), "{}", printable(line)));
}

pub fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<Line> {
    let rows: Vec<_> =
        [heading.map(String::from)].into_iter().chain(rows).map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>();
    rows.iter()
        .enumerate()
        .map(|(n, row)| (if n == 0 { Tone::Heading } else { Tone::Plain }, line(row).trim_end().into()))
        .collect()
}

/// Asks a question, and returns whether the answer was yes.
pub fn confirm(question: &str) -> Result<bool> {
    note(&format!("{question} [y/N]"));
    let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

pub fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn age(since: jiff::Timestamp) -> String {
    span(Duration::from_secs(jiff::Timestamp::now().duration_since(since).as_secs().max(0).unsigned_abs()))
}

/// Returns who has opened a VM's console, as text to append to a table cell.
pub fn viewers(consoles: &[Console]) -> String {
    let users = std::collections::BTreeSet::from_iter(consoles.iter().map(|console| &*console.user));
    if users.is_empty() { String::new() } else { format!(", console by {}", Vec::from_iter(users).join(" and ")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yaml_that_is_safe_to_print_reads_back_as_the_same_text() {
        let pieces = [
            "a", " ", "\n", "\r", "\t", "\u{1b}", "\u{85}", "\u{202e}", "\u{2028}", "\u{feff}", "\\", "'", "\"", ": ",
            "#", "я",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let length = [1, 4, 90][random.usize(..3)];
            let text = String::from_iter(std::iter::repeat_with(|| pieces[random.usize(..pieces.len())]).take(length));
            let data = serde_json::json!({"list": [{"text": text}]});
            let printed = String::from_iter(to_yaml(&data).unwrap().lines().map(|line| printable(line) + "\n"));
            assert_eq!(serde_yaml::from_str::<serde_json::Value>(&printed).unwrap(), data, "{printed}");
        }
    }
}
