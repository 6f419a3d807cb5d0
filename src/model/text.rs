//! Text from outside, made fit for a status or a log line.

use icu_normalizer::{ComposingNormalizerBorrowed, DecomposingNormalizerBorrowed};
use std::collections::BTreeSet;

/// Cuts a text to `longest` characters. The middle goes, since an error's cause often follows a long path.
pub fn abridged(text: &str, longest: usize) -> String {
    let count = text.chars().count();
    if count <= longest {
        return text.into();
    }
    let (start, end) = (longest / 2, longest.saturating_sub(1) / 2);
    text.chars().take(start).chain(['…']).chain(text.chars().skip(count - end)).collect()
}

/// Cuts a text to one short line with no control characters.
pub fn brief(text: &str) -> String {
    abridged(text, 500).replace(char::is_control, " ")
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Returns the form in which texts are compared, whatever their case and however their accents are encoded.
pub fn folded(text: &str) -> String {
    ComposingNormalizerBorrowed::new_nfc().normalize(text).to_lowercase()
}

/// Returns a regular expression that finds in a text what `folded` would. PostgreSQL's own folding depends on its locale.
pub fn loose_pattern(text: &str) -> String {
    let escaped = |c: char| if c.is_ascii_punctuation() { format!("\\{c}") } else { c.into() };
    let forms = |c: char| {
        let cases = [c.to_string(), c.to_uppercase().to_string()];
        let decomposed =
            cases.clone().map(|case| DecomposingNormalizerBorrowed::new_nfd().normalize(&case).into_owned());
        let forms = BTreeSet::from_iter(
            cases.iter().chain(&decomposed).map(|form| String::from_iter(form.chars().map(escaped))),
        );
        format!("(?:{})", Vec::from_iter(forms).join("|"))
    };
    folded(text).chars().map(forms).collect()
}

/// Quotes a text as one word for a POSIX shell.
pub fn posix_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_keeps_both_its_ends() {
        for (text, longest, expected) in [("abcde", 5, "abcde"), ("яbcdeя", 5, "яb…eя"), ("abcdef", 4, "ab…f")]
        {
            assert_eq!(abridged(text, longest), expected);
        }
    }
}
