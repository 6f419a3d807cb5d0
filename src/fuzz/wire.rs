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

/// Decompresses a frame as far as a download with a small limit would.
pub fn zstd(frame: &[u8]) {
    const PIECE: usize = 300_000;
    let Some(mut decompressor) = Decompressor::new(frame) else { return };
    for _ in 0..8 {
        let Some(piece) = decompressor.next(PIECE).filter(|_| !decompressor.is_finished()) else { return };
        assert_eq!(piece.len(), PIECE, "a download would go on without progress");
    }
}
