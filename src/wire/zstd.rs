//! Undoes the compression with which a guest sends an output. The guest chooses every byte, so memory is bounded here.

use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use std::collections::VecDeque;
use std::io::Read;

/// `zstd -1` needs half of this.
const LARGEST_WINDOW: u64 = 1 << 20;
/// The most input that one step takes: the frame's header, a block with its own, and a checksum.
const LONGEST_STEP: usize = (128 << 10) + 32;

/// One frame, which arrives in pieces.
#[derive(Default)]
pub struct Decompressor {
    frame: Option<FrameDecoder>,
    input: VecDeque<u8>,
}

impl Decompressor {
    /// Whether more input is due. Giving it only then keeps little in memory.
    pub fn wants_input(&self) -> bool {
        self.input.len() < LONGEST_STEP
    }

    pub fn is_finished(&self) -> bool {
        self.frame.as_ref().is_some_and(|frame| frame.is_finished() && frame.can_collect() == 0)
    }

    /// Takes more input, and returns up to `most` bytes of output. `is_all` says that no input follows.
    /// Returns `None` if the input is not exactly one frame.
    pub fn next(&mut self, input: &[u8], is_all: bool, most: usize) -> Option<Vec<u8>> {
        self.input.extend(input);
        while is_all || !self.wants_input() {
            match &mut self.frame {
                Some(frame) if frame.is_finished() && !self.input.is_empty() => return None,
                Some(frame) if frame.is_finished() || frame.can_collect() >= most => break,
                Some(frame) => _ = frame.decode_blocks(&mut self.input, BlockDecodingStrategy::UptoBlocks(1)).ok()?,
                None => {
                    let frame = self.frame.insert(FrameDecoder::new());
                    frame.set_max_window_size(LARGEST_WINDOW);
                    frame.init(&mut self.input).ok()?;
                }
            }
        }
        let mut output = Vec::new();
        self.frame.iter_mut().try_for_each(|frame| frame.take(most as u64).read_to_end(&mut output).map(drop)).ok()?;
        Some(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    fn decompress(frame: &[u8], piece: usize) -> Option<Vec<u8>> {
        let (mut decompressor, mut pieces, mut output) = (Decompressor::default(), frame.chunks(piece), Vec::new());
        while !decompressor.is_finished() || pieces.len() > 0 {
            let input = if decompressor.wants_input() { pieces.next().unwrap_or_default() } else { &[] };
            let next = decompressor.next(input, pieces.len() == 0, 50_000)?;
            assert!(next.len() <= 50_000 && decompressor.input.len() <= LONGEST_STEP + piece);
            output.extend(next);
        }
        Some(output)
    }

    #[test]
    fn only_one_whole_frame_is_taken_however_it_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let content = Vec::from_iter((0..700_000).map(|at| if at % 200_000 < 120_000 { random.u8(..) } else { 7 }));
        let frame = compress_to_vec(&content[..], CompressionLevel::Fastest);
        for piece in [1000, 140_000, 1 << 20] {
            assert!(decompress(&frame, piece) == Some(content.clone()));
            assert!(decompress(&frame[..frame.len() - 1], piece).is_none());
            assert!(decompress(&frame.repeat(2), piece).is_none());
        }
        // The sixth byte asks for a window of 64 MiB.
        assert_eq!(decompress(b"\x28\xb5\x2f\xfd\x00\x48\x01\0\0", 9), Some(Vec::new()));
        assert_eq!(decompress(b"\x28\xb5\x2f\xfd\x00\x80\x01\0\0", 9), None);
    }
}
