//! The web view must not work against its user: redraws, filters and the form that submits files.

use crate::support::*;
use crate::ui::{open, profile};

#[tokio::test]
async fn on_a_busy_fleet_focus_clicks_and_scrolling_stay_where_the_user_put_them() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9299)).await;
    w.lease("mine", "p").await;
    let (_ui, browser) = open(&w).await;
    let churn = async {
        for number in 0.. {
            let name = format!("busy-{number}");
            w.run_job(&name, "p").await;
            if number >= 20 {
                w.delete_job(&format!("busy-{}", number - 20)).await;
            }
        }
    };
    let redrawn = async || {
        let before = browser.until("document.querySelector('tbody').innerText").await;
        browser.until(&format!("document.querySelector('tbody').innerText != {before}")).await;
    };
    let user = async {
        browser.click("9100: leased").await;
        browser.shows(&["History", "default/mine"]).await;

        browser.go("/jobs").await;
        browser.until("(window.chosen = document.querySelector('a[href*=mine]')).focus() || true").await;
        redrawn().await;
        assert_eq!(browser.run("return document.activeElement == chosen && chosen.textContent").await, "mine");
        // The list is redrawn each second, so a redraw falls due during this click. The row may be another by the press.
        let note = "onpointerdown = (event) => window.pressed = event.target; \
            onclick = (event) => { event.preventDefault(); window.wasWhole = event.target == pressed }";
        browser.run(note).await;
        browser.click_slowly("tbody a", 1100).await;
        assert_eq!(browser.run("return wasWhole").await, true);

        browser.go("/history").await;
        browser.set_look(390, 800, "light").await;
        browser.until("document.querySelector('.scrolls').scrollLeft = 120").await;
        redrawn().await;
        assert_eq!(browser.run("return document.querySelector('.scrolls').scrollLeft").await, 120);
    };
    tokio::select! { () = churn => (), () = user => () }
    assert_eq!(browser.errors().await, [""; 0]);
}

#[tokio::test]
async fn a_filter_drops_the_old_answer_and_a_time_means_the_same_to_everyone() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9103)).await;
    let name = "Re\u{301}sume\u{301} of the quarterly figures for the board of directors, final_v2.pdf.exe";
    w.add(job("j", [worker("work", "p")]).with(json!({"sample": {"name": name, "sha256": stack::sha256("x")}}))).await;
    let started = w.running("j", "work").await["stages"][0]["startTime"].text().to_owned();
    let (_ui, browser) = open(&w).await;
    for page in ["/jobs?text=SUM%C3%89", "/history?search=SUM%C3%89"] {
        browser.go(page).await;
        browser.shows(&[name]).await;
        assert_eq!(
            browser
                .run("const name = document.querySelector('.name'); return name.scrollWidth > name.clientWidth")
                .await,
            false
        );
        let typed = "const field = document.querySelector('[type=search]'); field.value = 'other'; \
            field.dispatchEvent(new Event('input', {bubbles: true})); return document.body.innerText";
        assert!(!browser.run(typed).await.text().contains(name));
        browser.shows(&["here matches"]).await;
    }

    browser.set_time_zone("Asia/Kolkata").await;
    browser.go(&format!("/history?at={started:.16}Z")).await;
    browser.shows(&["default/j", "Times are in the zone Asia/"]).await;
    let typed = "const field = document.querySelector('[name=at]'); field.value = '2020-01-01T10:00'; \
        field.dispatchEvent(new Event('input', {bubbles: true})); return decodeURIComponent(location.search)";
    assert_eq!(browser.run(typed).await, "?at=2020-01-01T04:30Z");
    browser.shows(&["No lease here matches"]).await;
    browser.go("/history?vmid=many").await;
    browser.shows(&["A value in this address makes no sense"]).await;
}

#[tokio::test]
async fn dropped_files_keep_their_profile_survive_paging_and_can_be_retried() {
    let (w, store) = World::with_bare_pool(false).await;
    w.add_namespace("lab").await;
    w.add_namespace("bare").await;
    let stages = json!([timed("run", "p", 0).with(json!({"inputs": [{"sample": true}]}))]);
    for (namespace, name) in [("default", "a"), ("default", "b"), ("lab", "a"), ("lab", "b"), ("bare", "a")] {
        let mut profile = profile(name, stages.clone());
        profile["metadata"]["namespace"] = namespace.into();
        w.add(profile).await;
    }
    for number in 0..51 {
        w.add(job(&format!("j{number}"), [timed("run", "absent", 0)])).await;
    }
    let (_ui, browser) = open(&w).await;
    browser.go("/jobs").await;
    browser.click("b").await;
    browser.drop_files(".drop", &[&w.file("one.exe", "1"), &w.file("two.exe", "2")]).await;
    browser.click("Older").await;
    browser.shows(&["51–51 of 51", "one.exe", "two.exe"]).await;

    let select_all = "\u{e009}a\u{e000}";
    browser.type_into("//input[@name='into']", &format!("{select_all}bare")).await;
    browser.shows(&["Namespace bare has no profile b"]).await;
    browser.type_into("//input[@name='into']", &format!("{select_all}lab")).await;
    store.take_away();
    browser.click("Submit").await;
    browser.until("document.querySelectorAll('.uploads .bad').length == 2").await;
    store.bring_back();
    browser.click("Remove").await;
    browser.click("Retry").await;
    let job = browser.until("document.querySelector('.uploads a').textContent").await;
    let spec = w.job(&format!("lab/{}", job.text())).await["spec"].take();
    assert_eq!((spec["profile"].text(), spec["sample"]["name"].text()), ("b", "one.exe"));
    assert!(!browser.shows(&[]).await.contains("two.exe"));
}
