//! One commit moves a boundary between two pools, and `plan` says what that does.

use crate::support::*;
use futures::future::join_all;

fn taking(from: &str) -> Value {
    json!({"vmidRange": {"takeFrom": [from]}})
}

fn list(pools: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": pools}).to_string()
}

/// As Flux does: all are tried before any is stored.
async fn sync(w: &World, pools: &[Value]) -> Result<(), String> {
    for dry_run in ["--dry-run=server", "--dry-run=none"] {
        let applied = w.run("kubectl", &["apply", "--server-side", dry_run, "-f", "-"], &list(pools)).await;
        if applied.code != 0 {
            return Err(applied.stderr);
        }
    }
    Ok(())
}

#[tokio::test]
async fn one_commit_moves_a_boundary_under_leases_by_either_tool_in_either_order() {
    let w = World::new([]).await;
    for (round, (by_flux, taker_first)) in
        [(true, true), (true, false), (false, true), (false, false)].into_iter().enumerate()
    {
        let (base, giver, taker) = (10_000 + 100 * round as u32, format!("giver{round}"), format!("taker{round}"));
        let commit = async |mut pools: [Value; 2]| {
            if taker_first {
                pools.reverse();
            }
            if by_flux { sync(&w, &pools).await } else { w.apply(&list(&pools)).await.map(drop) }
        };
        commit([pool(&giver, base + 1, base + 3), pool(&taker, base, base)]).await.unwrap();
        let name = |pool: &str, number: u32| format!("{pool}-{number}");
        for (pool, number) in [(&taker, 0), (&giver, 1), (&giver, 2), (&giver, 3)] {
            assert_eq!(w.lease(&name(pool, number), pool).await, base + number);
        }

        commit([pool(&giver, base + 3, base + 3), pool(&taker, base, base + 2).with(taking(&giver))]).await.unwrap();
        let waits = |status: &Value| {
            status.holds("Reconciling").is_some_and(|c| c["message"].text().contains(&format!("\"{giver}\" passes")))
        };
        assert!(w.pool_status(&taker, waits).await.holds("Ready").is_some());
        w.add(job(&name(&taker, 9), [worker("work", &taker)])).await;
        w.waiting(&name(&taker, 9), "PoolExhausted").await;
        w.release(&name(&giver, 2)).await;
        assert_eq!(vmid(&w.running(&name(&taker, 9), "work").await), base + 2);

        commit([pool(&giver, base + 1, base + 3).with(taking(&taker)), pool(&taker, base, base)]).await.unwrap();
        for (pool, number) in [(&taker, 0), (&taker, 9), (&giver, 1), (&giver, 3)] {
            w.release(&name(pool, number)).await;
        }
        w.pool_status(&giver, |status| status["free"] == 3 && status.holds("Reconciling").is_none()).await;
    }
    w.ends_clean().await;
    assert_eq!(w.rows("SELECT DISTINCT reason FROM sandpool.lease_history").await, json!([["Succeeded"]]));
}

#[tokio::test]
async fn a_taker_gets_only_what_its_giver_has_dropped_and_no_other_overlap_is_admitted() {
    let w = World::new([pool("giver", 9104, 9107), pool("taker", 9100, 9103)]).await;
    w.change_pool("taker", range(9100, 9109).with(taking("giver"))).await;
    w.pool_status("taker", |status| status["free"] == 6).await;
    w.prints(&["status"], 0, &["vmids 9104-9107 are still in the range of pool \"giver\"; shrink that"]).await;
    w.change_pool("giver", range(9105, 9107).with(json!({"warm": 1}))).await;
    w.pool_status("taker", |status| status["free"] == 7).await;
    w.pool_status("giver", |status| status["free"] == 3 && status.holds("Ready").is_some()).await;
    for (name, change) in [("giver", range(9104, 9107)), ("taker", json!({"vmidRange": {"takeFrom": null}}))] {
        assert_contains(
            &w.patch_pool(name, json!({"spec": change})).await.unwrap_err(),
            &["overlaps pool", "takeFrom"],
        );
    }

    w.add_pool(pool("large", 10_000, 10_099)).await;
    for base in (10_000..10_100).step_by(20) {
        let rivals = (0..6).map(|n| w.create(pool(&format!("r{base}-{n}"), base + n, base + 9).with(taking("large"))));
        assert_eq!(join_all(rivals).await.iter().flatten().count(), 1);
    }
}

#[tokio::test]
async fn plan_foretells_the_refusal_the_hand_over_and_what_the_revert_needs() {
    let w = World::on(Stack::start_with(BINARY, &[("pve1", 8192)]).await, []).await;
    let warm = json!({"warm": 1});
    let before = [pool("linux", 9104, 9107), pool("windows", 9100, 9103).with(warm.clone())];
    sync(&w, &before).await.unwrap();
    w.pool_status("windows", |status| status["warm"] == 1).await;
    w.lease("holder", "linux").await;
    let commit = |more: Value| [pool("linux", 9106, 9106), pool("windows", 9100, 9105).with(warm.clone()).with(more)];

    let careless = w.file("careless.json", list(&commit(json!({}))));
    w.prints(&["plan", &careless], 1, &["REFUSED: spec.vmidRange: 9100-9105 overlaps", "takeFrom: [linux]"]).await;
    assert_contains(&sync(&w, &commit(json!({}))).await.unwrap_err(), &["takeFrom: [linux]"]);

    let careful = commit(taking("linux").with(json!({"readiness": {"until": "GuestAgent"}})));
    let (old, new) = (w.file("old.json", list(&before)), w.file("new.json", list(&careful)));
    let effects = [
        "takes vmids 9104-9105 from pool linux, waiting for default/holder on 9104 (running)",
        "gives vmids 9104-9105 to pool windows",
        "drains vmids 9107",
        "replaces its 1 warm VMs",
        "a revert of this must also set vmidRange.takeFrom: [windows] in pool linux",
        "take 7.0 GiB of RAM, and their nodes have 8.0 GiB.",
    ];
    w.prints(&["plan", &new], 0, &effects).await;
    let offline = ["--context", "nowhere", "plan"];
    w.prints(
        &[&offline[..], &[&new, "--from", &old, "-o", "markdown"]].concat(),
        0,
        &["**change pool windows**\n- takes vmids 9104-9105", r"\[windows\]"],
    )
    .await;
    let in_part = w.file("part.json", list(&[pool("linux", 9105, 9107), careful[1].clone()]));
    w.prints(&["plan", &in_part], 0, &["takes vmids 9104 from pool linux, waiting for", "waits for vmids 9105"]).await;
    sync(&w, &careful).await.unwrap();
    w.prints(&["plan", &new], 0, &["No pool changes."]).await;
    w.prints(&["plan", &old], 1, &["REFUSED", "takeFrom: [windows]"]).await;
    assert_contains(&sync(&w, &before).await.unwrap_err(), &["takeFrom: [windows]"]);

    let immutable =
        list(&[before[0].clone().with(json!({"guestType": "bsd"})), job("holder", [timed("work", "windws", 1)])]);
    w.prints(&["plan", &w.file("immutable.json", immutable)], 1, &["guestType is immutable", "stages is immutable"])
        .await;
    let only_one = w.file("one.json", list(&before[..1]));
    w.prints(
        &[&offline[..], &[&only_one, "--from", &old]].concat(),
        0,
        &["delete pool windows\n  drains vmids 9100-9103"],
    )
    .await;
}
