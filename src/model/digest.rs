//! SHA-256, by which files are named.

use aws_lc_rs::digest::{Context, SHA256};

/// The running hash and size of a file that is being read.
#[derive(Clone)]
pub struct Digest {
    context: Context,
    pub bytes: u64,
}

impl Default for Digest {
    fn default() -> Self {
        Self { context: Context::new(&SHA256), bytes: 0 }
    }
}

impl Digest {
    pub fn update(&mut self, data: &[u8]) {
        self.context.update(data);
        self.bytes += data.len() as u64;
    }

    pub fn read(mut source: impl std::io::Read) -> std::io::Result<Self> {
        let mut digest = Self::default();
        std::io::copy(&mut source, &mut digest)?;
        Ok(digest)
    }

    pub fn sha256(&self) -> String {
        hex::encode(self.context.clone().finish())
    }
}

impl std::io::Write for Digest {
    fn write(&mut self, data: &[u8]) -> std::io::Result<usize> {
        self.update(data);
        Ok(data.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn sha256(data: impl AsRef<[u8]>) -> String {
    hex::encode(aws_lc_rs::digest::digest(&SHA256, data.as_ref()))
}

pub fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
