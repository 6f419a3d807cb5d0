//! The largest jobs can end, and finished ones cost the leader next to nothing.

use crate::support::*;

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn the_largest_job_ends_with_every_output_accounted_for() {
    let (w, _store) = World::with_bare_pool(false).await;
    let outputs = (0..32)
        .map(|n| output(&format!("{n:o>63}"), &format!("/{}", "p".repeat(1023))).with(json!({"optional": true})));
    let more = json!({"outputs": Value::from_iter(outputs)});
    w.add(job("j", (0..16).map(|n| exec(&format!("{n:s>63}"), "p", "flood 5000 01").with(more.clone())))).await;
    w.counts_up_to("SELECT count(*) FROM sandpool.stages", 16).await;
    for stage in w.succeeded("j").await["stages"].as_array().unwrap() {
        assert_eq!(stage["missingFiles"].as_array().unwrap().len(), 32);
        assert!(
            stage["missingFiles"][31]["message"].text().ends_with("No such file or directory"),
            "{}",
            stage["missingFiles"][31]
        );
        assert!(stage["output"]["stderr"].text().ends_with('\u{1}') && stage["output"]["truncated"] == true);
    }
    w.ends_clean().await;
}

#[tokio::test]
async fn a_job_that_leaves_no_room_for_its_status_is_refused_before_it_takes_a_vm() {
    let w = World::new([pool("p", 9100, 9100).with(discs())]).await;
    let with_texts = |count: usize, character: &str| {
        let inputs = (0..count).map(|n| json!({"name": format!("f{n}"), "text": character.repeat(65_536)}));
        job("j", [timed("run", "p", 0).with(json!({"inputs": Value::from_iter(inputs)}))])
    };
    assert_contains(&w.create(with_texts(23, "a")).await.unwrap_err(), &["larger than 800 KiB"]);
    // JSON takes six bytes for each of these.
    w.add(with_texts(3, "\u{1}")).await;
    w.failed("j", "InvalidSpec", "only 800 leave room for its status").await;
    for (job, message) in [(with_texts(23, "a"), "larger than 800 KiB"), (with_texts(3, "<"), "leave room")] {
        assert_contains(&w.run(BINARY, &["check", "-"], &job.to_string()).await.stdout, &[message]);
    }
    assert_eq!(w.count(Action::Created), 0);
}

#[tokio::test]
async fn the_leaders_memory_does_not_grow_with_what_finished_jobs_printed() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let analysis = |name: &str| {
        let stages = ["a", "b", "c", "d"].map(|name| exec(name, "p", "flood 4096 01"));
        job(name, stages).with(json!({"analysisId": "6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6"}))
    };
    let replay = async |numbers: std::ops::Range<usize>| {
        for name in numbers.map(|number| format!("j{number}")) {
            w.add(analysis(&name)).await;
            until("a replay", async || w.job(&name).await["status"].holds("Complete").map(drop)).await;
        }
        memory_kib(w.controller.pid(), "RssAnon:").cast_signed()
    };
    // Each of these has a status of 200 KiB.
    let (before, after) = (replay(0..10).await, replay(10..110).await);
    assert!(after - before < 5000, "100 jobs took it from {before} to {after} KiB");

    w.patch_job("j0", json!({"spec": {"ttlSecondsAfterFinished": 0}})).await.unwrap();
    until("a finished job to expire", async || w.job("j0").await.is_null().then_some(())).await;
}
