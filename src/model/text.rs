//! Text from outside, made fit for a status or a log line.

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
