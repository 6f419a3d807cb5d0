//! An output that its guest has compressed. It waits in a temporary file until all of it has come and has been checked, so
//! that a download which waits for its turn holds no memory.

use super::GuestError;
use super::snapshot::{PIECE, not_as_said};
use crate::wire::zstd::Decompressor;
use std::fs::File;
use std::io::{BufReader, Seek, Write};

pub enum Compressed {
    /// The file is made with the first piece.
    Arriving(Option<File>),
    Arrived(Box<Decompressor<BufReader<File>>>),
}

/// A piece of the output, which may be empty, and what is left of it.
type Step = (Vec<u8>, Option<Compressed>);

impl Compressed {
    /// Adds what has just been read, if anything has. `is_all` says that nothing follows.
    pub async fn advance(self, read: Vec<u8>, is_all: bool) -> Result<Step, GuestError> {
        // A guest can make a piece slow to decompress, and the loops must not wait for that.
        tokio::task::spawn_blocking(move || self.step(&read, is_all)).await.map_err(|_| not_as_said())?
    }

    fn step(self, read: &[u8], is_all: bool) -> Result<Step, GuestError> {
        let mut decompressor = match self {
            Self::Arrived(decompressor) => decompressor,
            Self::Arriving(file) => {
                let mut file = file.map_or_else(tempfile::tempfile, Ok)?;
                file.write_all(read)?;
                if !is_all {
                    return Ok((Vec::new(), Some(Self::Arriving(Some(file)))));
                }
                file.rewind()?;
                Box::new(Decompressor::new(BufReader::new(file)).ok_or_else(not_as_said)?)
            }
        };
        let piece = decompressor.next(PIECE).ok_or_else(not_as_said)?;
        Ok((piece, (!decompressor.is_finished()).then_some(Self::Arrived(decompressor))))
    }
}
