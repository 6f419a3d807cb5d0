//! Private networks and `sandpool-gateway` on real guests of the tools image.

use crate::reports::{CROWD, PROFILES, json_of, script, world_with};
use crate::support::*;

/// Each line makes one kind of contact.
const CONTACTS: &str = "nslookup first.example
wget -q -O /dev/null http://second.example/payload
wget -q -O /dev/null --no-check-certificate https://third.example/
echo hello | nc -w 2 203.0.113.7 4444";

async fn tcpdump(w: &World, stage: &Value) -> String {
    let capture = w.file("capture.pcap", w.content(stage, "pcap").await);
    let read = w.run("tcpdump", &["-Z", "root", "-n", "-r", &capture], "").await;
    assert_eq!(read.code, 0, "{}", read.stderr);
    read.stdout
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn the_report_has_whom_a_sample_tried_to_reach_even_if_it_powers_off_and_a_flood_is_cut() {
    let _turn = CROWD.lock().await;
    let Some((w, _store)) = world_with(PROFILES).await else { return };
    let patient = w.file("patient.yaml", PROFILES.replace("{seconds: 60}", "{seconds: 3600}"));
    let submit = ["submit", &w.file("calls", script(&format!("{CONTACTS}\npoweroff -f"))), "-f", &patient, "--once"];
    let job = json_of(&w, &submit, 0).await[0]["job"].text().to_owned();
    let gateway = json!({"pool": "tools", "start": ["sandpool-gateway", "start", "--bytes", "300000"]});
    let flood =
        sh("run", "head -c 3000000 /dev/zero | nc -w 5 203.0.113.7 9; wget -q -O /dev/null http://after.example/");
    w.add(crate::support::job("floods", [flood.with(json!({"pool": "triage", "gateway": gateway}))])).await;

    let stage = &w.succeeded_slowly(&job).await["stages"][0];
    assert_eq!((observed(stage), &file(stage, "pcap")["truncated"]), ("Started, PoweredOff".into(), &json!(false)));
    assert_contains(&tcpdump(&w, stage).await, &["A? first.example", "GET /payload", ".443:", "> 203.0.113.7.4444"]);
    let contacts = ["first.example", "GET http://second.example/payload", "third.example:443", "203.0.113.7:4444"];
    w.prints(&["report", &job], 0, &contacts).await;
    w.prints(&[&submit[..], &["--wait"]].concat(), 0, &["0 files changed", "network contacts"]).await;

    let stage = &w.succeeded_slowly("floods").await["stages"][0];
    assert_contains(file(stage, "pcap")["incomplete"].text(), &["the capture was cut"]);
    assert!(
        file(stage, "pcap")["bytes"].as_u64() <= Some(300_000) && tcpdump(&w, stage).await.contains("203.0.113.7.9")
    );
    assert_contains(&String::from_utf8(w.content(stage, "network").await).unwrap(), &["after.example"]);
    w.ends_clean().await;
}

/// Has two jobs send frames, untagged and with each tag that is in use, beside a warm VM. Returns for each of the three
/// whether it got a frame from another.
async fn overhearing(template: Guest, network: Value) -> Vec<bool> {
    let w = World::new([]).await;
    w.proxmox.add(template);
    w.add_pool(pool("p", 9100, 9102).with(posix()).with(network).with(json!({"template": {"vmid": 9003}, "warm": 1})))
        .await;
    let shout = "ip link set eth0 up; arping -c 2 -I eth0 -s 0.0.0.0 -D 192.0.2.1
        for tag in 1 100 101 102; do
          ip link add link eth0 name v$tag type vlan id $tag && ip link set v$tag up || exit
          arping -c 1 -w 1 -I v$tag -D 192.0.2.1
        done; true";
    for name in ["a", "b"] {
        let repeated = format!(
            "while {{ {shout}; }} && echo shouted >/dev/ttyS0; do for tag in 1 100 101 102; do ip link del v$tag; done; sleep 1; done"
        );
        w.add(job(name, [sh("run", &repeated)])).await;
    }
    let rounds = || {
        Vec::from_iter(
            w.proxmox.clones().iter().map(|vm| w.proxmox.serial_output(vm.instance).matches("shouted").count()),
        )
    };
    let all_up = async || {
        (w.pool("p").await["status"]["warm"] == 1 && rounds().iter().filter(|count| **count > 0).count() == 2)
            .then(rounds)
    };
    let before = stack::until_within(Duration::from_secs(400), "all three to run", all_up).await;
    let whole_round = async || rounds().iter().zip(&before).all(|(now, was)| *was == 0 || *now > was + 1).then_some(());
    stack::until_within(Duration::from_secs(400), "a whole round with all three", whole_round).await;
    w.assert_promises();
    Vec::from_iter(w.proxmox.clones().iter().map(|vm| w.proxmox.frames_from_others(vm) > 0))
}

#[tokio::test]
async fn private_vms_get_none_of_each_others_frames_and_shared_ones_do() {
    let _turn = CROWD.lock().await;
    let Some(template) = Guest::tools_template(9003, "pve1") else { return };
    assert_eq!(overhearing(template.clone().parked(), stack::manifests::private(100, 102)).await, [false; 3]);
    assert_eq!(overhearing(template, json!({})).await, [true; 3]);
}
