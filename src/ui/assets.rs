//! The page's own files, which contain no data and so need no session key.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::Html;
use axum::routing::get;

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$((concat!("/page/", $name), include_str!(concat!("page/", $name)))),*] };
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let scripts = files![
        "main.js",
        "dom.js",
        "server.js",
        "fleet.js",
        "jobs.js",
        "submit.js",
        "job.js",
        "actions.js",
        "screens.js",
        "console.js",
        "history.js",
        "sizing.js"
    ];
    let mut routes = Router::new();
    for (kind, files) in
        [("text/javascript", &scripts[..]), ("text/css", &files!["style.css"]), ("image/svg+xml", &files!["icon.svg"])]
    {
        for &(path, content) in files {
            routes = routes.route(path, get(([(CONTENT_TYPE, kind)], content)));
        }
    }
    let pages = ["/", "/jobs", "/jobs/{namespace}/{job}", "/history", "/sizing"];
    pages.into_iter().fold(routes, |routes, page| routes.route(page, get(Html(include_str!("page/index.html")))))
}
