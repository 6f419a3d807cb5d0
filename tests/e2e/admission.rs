//! Overlapping ranges are refused, however they race.

use crate::support::*;
use futures::future::join_all;

#[tokio::test]
async fn of_eight_overlapping_pools_created_at_once_exactly_one_is_admitted() {
    let w = World::new([]).await;
    for round in 0..20 {
        let base = 10_000 + round * 100;
        let verdicts =
            join_all((0..8).map(|n| w.create(pool(&format!("r{round}-p{n}"), base + n, base + n + 9)))).await;
        let winners: Vec<_> = verdicts.iter().flatten().map(|pool| pool["metadata"]["name"].text()).collect();
        assert_eq!(winners.len(), 1, "{verdicts:?}");
        for refusal in verdicts.iter().filter_map(|verdict| verdict.as_ref().err()) {
            assert_contains(refusal, &[&format!("overlaps pool \"{}\"", winners[0]), "the nearest free range"]);
        }
    }
}

#[tokio::test]
async fn only_what_is_stored_or_about_to_be_takes_a_range() {
    let w = World::new([pool("a", 9100, 9115)]).await;
    let dry_run =
        w.run("kubectl", &["apply", "--dry-run=server", "-f", "-"], &pool("dry", 9200, 9207).to_string()).await;
    assert_eq!(dry_run.code, 0, "{}", dry_run.stderr);
    assert_contains(&w.create(pool("a", 9200, 9207)).await.unwrap_err(), &["already exists"]);
    w.add(pool("real", 9200, 9207)).await;

    // With no leader to tidy up, the webhook has to see for itself that a reservation is superseded.
    for (grown, name, freed) in [(9131, "b", 9116), (9115, "c", 9108)] {
        w.patch_pool("a", json!({"spec": range(9100, grown)})).await.unwrap();
        w.patch_pool("a", json!({"spec": range(9100, freed - 1)})).await.unwrap();
        w.add(pool(name, freed, grown)).await;
    }
    for (name, slots) in [("a", 8), ("b", 16), ("c", 8)] {
        w.pool_status(name, |status| status["free"] == slots).await;
    }
    w.delete_pool("real").await;
    w.add_pool(pool("heir", 9200, 9207)).await;
}

#[tokio::test]
async fn a_refusal_lists_every_fault() {
    let w = World::new([pool("a", 9100, 9107), pool("b", 9110, 9117).with(json!({"template": {"vmid": 9001}}))]).await;
    let refusal =
        w.apply(&pool("c", 9001, 9111).with(json!({"template": {"vmid": 9115}})).to_string()).await.unwrap_err();
    let faults = [
        "pool \"a\" (9100-9107) at vmids 9100-9107",
        "at vmids 9110-9111",
        "vmid 9001, a template of pool \"b\"",
        "spec.template: vmid 9115",
    ];
    assert_contains(&refusal, &faults);
    assert_contains(
        &w.patch_pool("a", json!({"spec": range(9100, 9110)})).await.unwrap_err(),
        &["overlaps pool \"b\""],
    );
}

#[tokio::test]
async fn an_overlap_that_gets_past_admission_stalls_the_newcomer() {
    let w = World::new([pool("first", 9100, 9103)]).await;
    w.kubectl(&["delete", "validatingwebhookconfiguration", "sandpool"]).await;
    until("the webhook to be forgotten", async || w.create(pool("second", 9102, 9105)).await.ok()).await;
    let stalled = w.pool_holds("second", "Stalled").await;
    assert_eq!(stalled["reason"], "RangeOverlap");
    assert_contains(stalled["message"].text(), &["9102-9103", "\"first\""]);
    w.add(job("waits", [timed("run", "second", 0)])).await;
    w.waiting("waits", "PoolNotReady").await;
    w.pool_status("first", |status| status["free"] == 4 && status.holds("Ready").is_some()).await;

    w.change_pool("first", range(9100, 9101)).await;
    w.succeeded("waits").await;
    w.pool_status("second", |status| status["free"] == 4).await;
}

#[tokio::test]
async fn an_aging_certificate_is_renewed_with_no_failed_request() {
    let w = World::new([pool("a", 9100, 9107)]).await;
    let mut aging = rcgen::CertificateParams::new([]).unwrap();
    aging.not_before = time::OffsetDateTime::now_utc() - time::Duration::days(300);
    aging.not_after = aging.not_before + time::Duration::days(365);
    let key = rcgen::KeyPair::generate().unwrap();
    for renewal in 1..=2 {
        let patch =
            json!({"stringData": {"tls.crt": aging.self_signed(&key).unwrap().pem(), "tls.key": key.serialize_pem()}});
        w.kubectl(&["-n", "sandpool", "patch", "secret", "sandpool-webhook-tls", "-p", &patch.to_string()]).await;
        until("the new certificate to be served", async || {
            let served = w.controller.log().matches("serving a new webhook certificate").count();
            assert_contains(&w.create(pool("b", 9100, 9107)).await.unwrap_err(), &["overlaps pool \"a\""]);
            (served == renewal).then_some(())
        })
        .await;
    }
}
