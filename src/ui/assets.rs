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
        "actions.js",
        "console.js",
        "dom.js",
        "fleet.js",
        "format.js",
        "forms.js",
        "frames.js",
        "history.js",
        "job.js",
        "jobs.js",
        "keyboard.js",
        "main.js",
        "outputs.js",
        "report.js",
        "sample.js",
        "screens.js",
        "server.js",
        "sizing.js",
        "submit.js",
        "timeline.js",
        "widgets.js",
    ];
    let mut routes = Router::new();
    for (kind, files) in
        [("text/javascript", &scripts[..]), ("text/css", &files!["style.css"]), ("image/svg+xml", &files!["icon.svg"])]
    {
        for &(path, content) in files {
            routes = routes.route(path, get(([(CONTENT_TYPE, kind)], content)));
        }
    }
    // The script draws whichever page the address names, or says that there is none.
    routes.fallback(get(Html(include_str!("page/index.html"))))
}
