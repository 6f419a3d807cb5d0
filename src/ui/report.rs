//! A report, a page of each of its lists at a time. The browser never gets the whole of it, which may be very long.

use super::runs::{JobPath, Which};
use super::{Answer, Shared, Ui, refused};
use crate::model::run::Run;
use crate::model::text::{abridged, folded};
use crate::sync::lock;
use crate::views::network::Contact;
use crate::views::refusal::in_plain_words;
use crate::views::report::{self, Report};
use axum::Json;
use axum::extract::Query;
use serde::Deserialize;
use serde_json::{Value, json};
use std::io::Read;
use std::sync::{Arc, Mutex};
use tokio::task::spawn_blocking;

const ROWS_PER_PAGE: usize = 50;
/// The examiner's longest path fits in this.
const LONGEST_CELL: usize = 1200;

/// The report that was read last, with its namespace and its hash.
pub type Last = Mutex<Option<((String, String), Arc<Report>)>>;

/// What to search for, and how many rows of each list to pass over.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct View {
    find: String,
    files: usize,
    network: usize,
    yara: usize,
    unseen: usize,
}

impl Ui {
    async fn report(&self, run: &Run) -> Answer<Arc<Report>> {
        let key = (run.namespace.clone(), report::find(run).map_err(refused)?.file.sha256.clone());
        if let Some((_, report)) = lock(&self.last_report).as_ref().filter(|(last, _)| *last == key) {
            return Ok(report.clone());
        }
        let (mut content, mut json) = (self.access.fetch(&key.0, &key.1).await?, Vec::new());
        let read = move || content.read_to_end(&mut json).map_err(Into::into).and_then(|_| Report::parse(&json));
        let report = spawn_blocking(read).await.map_err(refused)?;
        let report =
            Arc::new(report.map_err(|why| refused(format!("cannot read the report: {}", in_plain_words(&why))))?);
        *lock(&self.last_report) = Some((key, report.clone()));
        Ok(report)
    }
}

pub async fn sections(
    ui: Shared,
    path: JobPath,
    Query(which): Query<Which>,
    Query(view): Query<View>,
) -> Answer<Json<Value>> {
    let report = ui.report(&ui.run(&path, &which).await?.0).await?;
    let (has_one_volume, find) = (report.has_one_volume(), folded(view.find.trim()));
    Ok(Json(json!({
        "yara": section(report.yara_heading(), &report.yara, |it| [it.rule.clone(), it.path.clone()], &find, view.yara),
        "network": section(report.network_heading(), &report.contacts(), Contact::cells, &find, view.network),
        "files": section(report.files_heading(), report.files_of_the_sample(), |file| file.cells(has_one_volume), &find, view.files),
        "unseen": section("Not examined".into(), &report.not_examined, |it| [it.what.clone(), it.why.clone()], &find, view.unseen),
    })))
}

fn section<'a, T: 'a, const N: usize>(
    heading: String,
    items: impl IntoIterator<Item = &'a T>,
    cells: impl Fn(&T) -> [String; N],
    find: &str,
    skip: usize,
) -> Value {
    let mut items = Vec::from_iter(items);
    let all = items.len();
    items.retain(|item| find.is_empty() || cells(item).iter().any(|cell| folded(cell).contains(find)));
    let rows = items
        .iter()
        .skip(skip)
        .take(ROWS_PER_PAGE)
        .map(|item| cells(item).map(|cell| abridged(&cell, LONGEST_CELL)).to_vec());
    json!({"heading": heading, "all": all, "total": items.len(), "skipped": skip, "rows": Vec::from_iter(rows)})
}
