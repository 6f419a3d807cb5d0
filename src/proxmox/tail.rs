//! Extracts the end of a guest's output without ever having all of it in memory.
//! Two streams of 16 MiB, escaped as JSON, can come to 192 MiB.

const TAIL_BYTES: usize = 4096;
/// The size of a block, which has more than `TAIL_BYTES` characters even if each is a six-byte escape.
const BLOCK: usize = (TAIL_BYTES + 1) * 6;
const DOCUMENT_LIMIT: usize = 1 << 20;

/// Copies a JSON document, dropping all but the last one or two blocks of each string.
#[derive(Default)]
pub struct Tails {
    json: Vec<u8>,
    /// Where the open string's text starts, and where its newest block does.
    string: Option<(usize, usize)>,
    after_backslash: bool,
    hex_digits_due: u8,
}

impl Tails {
    /// Copies the next chunk. Returns false once the document is too large even with its strings cut.
    pub fn push(&mut self, chunk: &[u8]) -> bool {
        for &byte in chunk {
            match self.string {
                None if byte == b'"' => self.string = Some((self.json.len() + 1, self.json.len() + 1)),
                None => {}
                Some(_) if self.after_backslash => {
                    self.after_backslash = false;
                    self.hex_digits_due = if byte == b'u' { 4 } else { 0 };
                }
                Some(_) if self.hex_digits_due > 0 => self.hex_digits_due -= 1,
                Some(_) if byte == b'"' => self.string = None,
                Some((start, block)) => {
                    self.after_backslash = byte == b'\\';
                    if self.json.len() - block >= BLOCK && !continues_character(byte) {
                        self.json.drain(start..block);
                        self.string = Some((start, self.json.len()));
                    }
                }
            }
            self.json.push(byte);
        }
        self.json.len() <= DOCUMENT_LIMIT
    }

    pub fn into_json(self) -> Vec<u8> {
        self.json
    }
}

fn continues_character(byte: u8) -> bool {
    byte & 0xC0 == 0x80
}

/// Turns a guest's output back into bytes. Proxmox sends each byte as one code point.
pub fn narrow(data: &str) -> Vec<u8> {
    data.chars().map(u8::try_from).collect::<Result<_, _>>().unwrap_or_else(|_| data.into())
}

/// Returns the last 4 KiB of output as UTF-8, and whether there was more.
pub fn text_tail(output: &[u8]) -> (String, bool) {
    let text = String::from_utf8_lossy(output);
    let start = text.ceil_char_boundary(text.len().saturating_sub(TAIL_BYTES));
    (text[start..].to_owned(), start > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_is_that_of_the_whole_output_however_it_is_escaped_and_chunked() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..40 {
            let alphabet = &["\0", "é", "\"", "\\", "日", "u", "😀", "\n"][..rng.usize(1..=8)];
            let longest = [100, 3000, 60_000][rng.usize(..3)];
            let output: String = (0..rng.usize(..longest)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            let sent: String = output.bytes().map(char::from).collect();
            let mut tails = Tails::default();
            for chunk in serde_json::json!([sent, 7]).to_string().as_bytes().chunks(rng.usize(1..5000)) {
                assert!(tails.push(chunk) && tails.json.len() < 2 * BLOCK + 32);
            }
            let (copied, after): (String, i32) = serde_json::from_slice(&tails.into_json()).unwrap();
            let (tail, truncated) = text_tail(&narrow(&copied));
            assert!(output.ends_with(&tail) && tail.len() <= 4096 && tail.len() + 3 >= output.len().min(4096));
            assert_eq!((truncated, after), (output.len() > 4096, 7));
        }
    }

    #[test]
    fn a_document_of_endless_small_values_is_refused() {
        assert!(!Tails::default().push("1,".repeat(DOCUMENT_LIMIT).as_bytes()));
    }
}
