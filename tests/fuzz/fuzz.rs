#![no_main]

use sandpool::fuzz::{TARGETS, Target};
use std::sync::LazyLock;

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("SANDPOOL_FUZZ").unwrap_or_default();
    TARGETS.into_iter().find(|(name, _)| *name == wanted).expect("SANDPOOL_FUZZ names no target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
