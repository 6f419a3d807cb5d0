//! Which stages read whose disks, and how many slots that takes.
//!
//! A *source* is a stage whose disks a later one, its *reader*, lists in `disks`. A source's VM is stopped when its stage
//! ends, and keeps its slot until its last reader is done.

use crate::api::job::Stage;
use serde::Serialize;
use std::collections::BTreeMap;

/// The file that tells a reader of its sources.
pub const ACCOUNT: &str = "sandpool.json";
/// How the serial number of every disk that sandpool attaches begins.
pub const SERIAL_PREFIX: &str = "sandpool-";

/// Returns the serial number under which a reader sees a drive of the source at this index of its `disks`.
/// QEMU allows 20 characters, and the longest takes 19.
pub fn serial(index: usize, drive: &str) -> String {
    format!("{SERIAL_PREFIX}{index}-{drive}")
}

pub fn reads(reader: &Stage, source: &str) -> bool {
    reader.disks.iter().any(|disks| disks.from == source)
}

/// Returns whether any of `stages` reads the disks of the stage of this name.
pub fn is_read(source: &str, stages: &[Stage]) -> bool {
    stages.iter().any(|stage| reads(stage, source))
}

/// A reader and its sources, as the scheduler needs them to pick their nodes.
#[derive(Serialize)]
pub struct Reader<'a> {
    stage: &'a str,
    pool: &'a str,
    sources: Vec<Source<'a>>,
}

#[derive(Serialize)]
struct Source<'a> {
    stage: &'a str,
    pool: &'a str,
}

/// Returns the readers from position `first` on.
pub fn readers(stages: &[Stage], first: usize) -> Vec<Reader<'_>> {
    let readers = stages.iter().skip(first).filter(|stage| !stage.disks.is_empty());
    let with_sources = readers.map(|reader| {
        let sources = stages.iter().filter(|source| reads(reader, &source.name));
        let sources = sources.map(|source| Source { stage: &source.name, pool: &source.pool }).collect();
        Reader { stage: &reader.name, pool: &reader.pool, sources }
    });
    with_sources.collect()
}

/// What a job can come to need of one pool while it has a stopped VM.
///
/// A job's first source is granted only if its claims fit beside those of the jobs that have begun. So stopped VMs never
/// take a slot that such a job cannot do without, and none of these jobs can block another.
#[derive(Serialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Claim {
    /// The most slots that the job's sources take at once.
    pub sources: i32,
    /// Whether it also needs a slot for a gateway, or for a stage that is no source. Those end by themselves, so all jobs can share one.
    pub passes: bool,
}

impl Claim {
    pub fn slots(self) -> i32 {
        self.sources + i32::from(self.passes)
    }
}

/// Returns a job's claims, by the pool's name.
pub fn claims(stages: &[Stage]) -> BTreeMap<&str, Claim> {
    let mut claims = BTreeMap::<&str, Claim>::new();
    for (position, stage) in stages.iter().enumerate() {
        let (so_far, remaining) = (&stages[..=position], &stages[position..]);
        let sources = Vec::from_iter(so_far.iter().filter(|source| is_read(&source.name, remaining)));
        if !sources.is_empty() {
            let claim = claims.entry(&stage.pool).or_default();
            claim.sources = claim.sources.max(sources.iter().filter(|source| source.pool == stage.pool).count() as i32);
            claim.passes |= !is_read(&stage.name, remaining);
            if let Some(gateway) = &stage.gateway {
                claims.entry(&gateway.pool).or_default().passes = true;
            }
        }
    }
    claims
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_job_claims_what_it_needs_while_it_has_a_stopped_vm() {
        // Each stage is its pool, followed by the positions of its sources.
        for (job, expected) in [
            ("p q", ""),
            ("p p0", "p:1+"),
            ("s w t1 s", "t:0+ w:1"),
            ("w s t0", "s:0+ t:0+ w:1"),
            ("w w t01", "t:0+ w:2"),
            ("w t0 w t2", "t:0+ w:1"),
            ("w t0 t1", "t:1+ w:1"),
        ] {
            let stage = |(position, text): (usize, &str)| {
                let disks = Vec::from_iter(text[1..].chars().map(|from| json!({"from": from})));
                serde_json::from_value(json!({"name": position.to_string(), "pool": text[..1], "disks": disks}))
                    .unwrap()
            };
            let stages: Vec<Stage> = job.split(' ').enumerate().map(stage).collect();
            let outline =
                |(pool, claim): (&str, Claim)| format!("{pool}:{}{}", claim.sources, "+".repeat(claim.passes.into()));
            assert_eq!(Vec::from_iter(claims(&stages).into_iter().map(outline)).join(" "), expected, "{job}");
        }
    }
}
