//! Undoes the compression with which a guest sends an output. The guest chooses every byte, so memory is bounded here.

use ruzstd::decoding::{FrameDecoder, StreamingDecoder};
use std::io::{BufRead, Read};

/// `zstd -1` needs half of this.
const LARGEST_WINDOW: u64 = 1 << 20;

/// Reads input that must be exactly one frame, with a checksum. Each method returns `None` if it is not.
pub struct Decompressor<R: Read>(StreamingDecoder<R, FrameDecoder>);

impl<R: BufRead> Decompressor<R> {
    pub fn new(input: R) -> Option<Self> {
        StreamingDecoder::new_with_max_window_size(input, LARGEST_WINDOW).ok().map(Self)
    }

    pub fn is_finished(&self) -> bool {
        self.0.decoder.is_finished() && self.0.decoder.can_collect() == 0
    }

    /// Returns up to `most` bytes of output.
    pub fn next(&mut self, most: usize) -> Option<Vec<u8>> {
        let mut output = Vec::new();
        (&mut self.0).take(most as u64).read_to_end(&mut output).ok()?;
        if !self.is_finished() {
            return Some(output);
        }
        let is_intact = self.0.decoder.get_checksum_from_data()? == self.0.decoder.get_calculated_checksum()?;
        (is_intact && self.0.get_mut().fill_buf().ok()?.is_empty()).then_some(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    fn decompress(frame: &[u8]) -> Option<Vec<u8>> {
        let (mut decompressor, mut output) = (Decompressor::new(frame)?, Vec::new());
        while !decompressor.is_finished() {
            output.extend(decompressor.next(50_000)?);
        }
        Some(output)
    }

    #[test]
    fn only_one_whole_frame_with_a_true_checksum_and_a_small_window_is_taken() {
        let mut random = fastrand::Rng::with_seed(1);
        let content = Vec::from_iter((0..700_000).map(|at| if at % 200_000 < 120_000 { random.u8(..) } else { 7 }));
        let frame = compress_to_vec(&content[..], CompressionLevel::Fastest);
        let with = |at: usize, byte| [&frame[..at], &[byte], &frame[at + 1..]].concat();
        assert!(decompress(&frame) == Some(content));
        // The sixth byte gives the window, and 0x80 asks for 64 MiB.
        for spoilt in [frame[..frame.len() - 1].to_vec(), frame.repeat(2), with(1000, !frame[1000]), with(5, 0x80)] {
            assert!(decompress(&spoilt).is_none());
        }
    }
}
