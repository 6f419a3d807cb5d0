//! The streams whose bytes a guest chooses: its screen, and its compressed outputs.

use crate::wire::rfb;
use crate::wire::screen::Screen;
use crate::wire::zstd::Decompressor;
use std::sync::LazyLock;
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().expect("a runtime"));

/// Logs in to a display that sends these bytes, and takes two pictures.
pub fn screen(sent: &[u8]) {
    let session = async {
        let mut server = tokio::io::join(sent, tokio::io::sink());
        rfb::log_in(&mut server, Some("password")).await?;
        let mut screen = Screen::open(server).await?;
        for _ in 0..2 {
            assert!(screen.capture().await?.png().is_ok(), "a picture that was taken cannot be saved");
        }
        std::io::Result::Ok(())
    };
    let _ = RUNTIME.block_on(session);
}

/// Checks that a frame gives the same output, or none, however it is cut. It is followed as far as a download with a small limit goes.
pub fn zstd(frame: &[u8]) {
    const LIMIT: usize = 2 << 20;
    let decompress = |piece: usize| {
        let (mut decompressor, mut pieces, mut output) = (Decompressor::default(), frame.chunks(piece), Vec::new());
        while output.len() < LIMIT && (!decompressor.is_finished() || pieces.len() > 0) {
            let input = if decompressor.wants_input() { pieces.next().unwrap_or_default() } else { &[] };
            let next = decompressor.next(input, pieces.len() == 0, LIMIT / 4)?;
            assert!(next.len() <= LIMIT / 4);
            output.extend(next);
        }
        Some(output)
    };
    assert!(decompress(usize::MAX) == decompress(7));
}
