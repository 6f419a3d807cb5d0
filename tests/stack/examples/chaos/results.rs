//! What is left of a job: its run once it has been deleted, and nothing once its sample has been erased.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::Value;
use stack::FileStore;
use stack::manifests::Manifest;
use stack::proxmox::Guest;
use tokio::time::{sleep, timeout};

use crate::Run;
use crate::clients::{JOB_LIMIT, Job, RETRY, delete, persist};
use crate::faults::is_stamped;
use crate::plans::{Kind, Plan, sample_name};
use crate::pools::Release;

async fn ask(run: &Run, method: &str, path: &str) -> Value {
    let answer =
        persist(async || run.stack.access(method, &format!("/namespaces/default{path}"), Vec::new()).await).await;
    serde_json::from_slice(&answer).expect("the access API answers in JSON")
}

/// Deletes a finished job, and asks for its run. A job that finished before an upgrade waits for that.
pub async fn retire(run: &Run, mut job: Job) -> Job {
    run.release.subscribe().wait_for(|release| *release == Release::Current).await.expect("the run has the sender");
    // The erasure has to delete its job by itself.
    if job.kind != Kind::Erased {
        let recorded = async {
            // Deleting a job would end its hold.
            let is_held = |guest: &Guest| is_stamped(guest, &format!("default/{}/one", job.name));
            while job.kind == Kind::Held && run.stack.proxmox.clones().iter().any(is_held) {
                sleep(RETRY * 4).await;
            }
            delete(run, &job.name).await;
            ask(run, "GET", &format!("/runs?job={}", job.name)).await["items"].get(0).cloned()
        };
        job.recorded = timeout(JOB_LIMIT, recorded).await.ok().flatten();
    }
    run.board.forget(&job.name);
    job
}

/// Uploads a job's sample, and soon erases it.
pub async fn erase(run: &Run, plan: &mut Plan) {
    // No upload is given up on, since one that arrived after the erasure would rightly be stored.
    while run.stack.upload("default", plan.sample.as_bytes()).await.is_err() {
        sleep(RETRY).await;
    }
    run.board.until(&plan.name, |status| status["phase"].is_string()).await;
    sleep(Duration::from_millis(plan.random.u64(..3000))).await;
    let path = format!("/erasures/{}", stack::sha256(&plan.sample));
    let mut traces = ask(run, "POST", &path).await;
    while traces["pending"] == true {
        sleep(RETRY * 4).await;
        traces = ask(run, "GET", &path).await;
    }
}

/// Looks for the erased samples in the file store's folder, in a dump of the database and among the jobs.
pub async fn traces_of_erased(run: &Run, store: &FileStore, jobs: &[Job]) -> Vec<String> {
    let listed = |folder| store.folder.join(folder).read_dir().into_iter().flatten().flatten();
    let files = listed("default").chain(listed("_parts")).map(|file| file.file_name().to_string_lossy().into_owned());
    let left = run.stack.all_jobs().await.into_iter().map(|job| job["metadata"]["name"].text().to_owned());
    traces(jobs, &Vec::from_iter(files.chain(left)).join(" "), &run.stack.back_up_database().await)
}

/// `names` are those of the stored files and of the jobs that exist. A dump may have a sample's hash, but not its name.
fn traces(jobs: &[Job], names: &str, dump: &str) -> Vec<String> {
    let names = HashSet::<&str>::from_iter(names.split([' ', '.', '#']));
    let words = HashSet::<&str>::from_iter(dump.split(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c)));
    let traces_of = |job: &Job| {
        let found = [
            (names.contains(job.spec["sample"]["sha256"].text()), "its file"),
            (names.contains(&*job.name), "its job"),
            (words.contains(&*job.name) || words.contains(&*sample_name(&job.name)), "its name in the database"),
        ];
        Vec::from_iter(
            found
                .iter()
                .filter(|(is_left, _)| *is_left)
                .map(|(_, what)| format!("the erasure of {} left {what}", job.name)),
        )
    };
    jobs.iter().filter(|job| job.kind == Kind::Erased).flat_map(traces_of).collect()
}

#[test]
fn each_trace_of_an_erased_sample_is_found() {
    let spec = serde_json::json!({"sample": {"sha256": "ab12"}});
    let jobs = [Job { name: "job-1".into(), kind: Kind::Erased, spec, ..Job::default() }];
    for (names, dump, expected) in [
        ("cd34 job-10", "ab12\tjob-1-again\tjob-10.sample", ""),
        ("ab12", "", "the erasure of job-1 left its file"),
        ("default.ab12#x", "", "the erasure of job-1 left its file"),
        ("job-1", "", "the erasure of job-1 left its job"),
        ("", "7\tjob-1.sample\t", "the erasure of job-1 left its name in the database"),
        ("", "default/job-1/one", "the erasure of job-1 left its name in the database"),
    ] {
        assert_eq!(traces(&jobs, names, dump).concat(), expected);
    }
}
