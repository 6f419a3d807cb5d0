//! Samples in encrypted zips.

use crate::support::*;
use std::io::Write;
use zip::unstable::write::FileOptionsExt;
use zip::write::{FileOptions, SimpleFileOptions};

fn zip<'a>(options: FileOptions<'_, '_, ()>, entries: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    archive.add_directory("folder", SimpleFileOptions::default()).unwrap();
    for (name, content) in entries {
        archive.start_file(name, options).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// Changes the size that a zip's directory states for its last entry.
fn with_stated_size(mut zip: Vec<u8>, size: u32) -> Vec<u8> {
    let entry = zip.windows(4).rposition(|magic| magic == b"PK\x01\x02").unwrap();
    zip[entry + 24..entry + 28].copy_from_slice(&size.to_le_bytes());
    zip
}

#[tokio::test]
async fn submit_takes_samples_out_of_encrypted_zips_within_limits() {
    let (w, _store) = World::with_bare_pool(false).await;
    let profile = w.file("job.json", echo_job("unused", b"").to_string());
    let submit = async |path: &str, flags: &[&str], code, parts: &[&str]| {
        w.prints(&[&["submit", path, "-f", &profile], flags].concat(), code, parts).await
    };
    let plain = SimpleFileOptions::default();
    let (weak, aes) = (
        plain.with_deprecated_encryption(b"infected").unwrap(),
        plain.with_aes_encryption(zip::AesMode::Aes256, "infected"),
    );
    let entries = [("../../счёт.exe", &b"first"[..]), ("folder/b", b"second"), ("__MACOSX/folder/._b", b"attributes")];
    let document = zip(plain, entries);
    let aes_zip = w.file("inbox/aes.zip", zip(aes, entries));
    w.file("inbox/document.docx", &document);
    w.file("inbox/weak", zip(weak, [("c", &b"third"[..])]));

    submit(&aes_zip, &[], 1, &["it is an encrypted zip; pass --password"]).await;
    submit(&aes_zip, &["--password", "clean"], 1, &["aes.zip/folder/b: the password is wrong"]).await;
    let names = Vec::from_iter((0..1001).map(|number| number.to_string()));
    let one = || zip(weak, [("a", &[0; 9999][..])]);
    for (content, cause) in [
        (zip(weak, names.iter().map(|name| (&**name, &[][..]))), "more than 1000 files"),
        (with_stated_size(one(), 257 << 20), "larger than 256 MiB"),
        (with_stated_size(one(), 3000 << 20), "more than 2048 MiB"),
        (with_stated_size(one(), 10), "damaged"),
    ] {
        submit(&w.file("bad.zip", content), &["--password", "infected"], 1, &[cause]).await;
    }
    assert!(w.all_jobs().await.is_empty());

    submit(&w.dir.join("inbox").display().to_string(), &["--password", "infected", "--wait"], 0, &["weak/c"]).await;
    submit(&aes_zip, &["--as-is", "--wait"], 0, &[]).await;
    let mut analysed = Vec::new();
    for job in w.all_jobs().await {
        analysed.push((
            job["spec"]["sample"]["name"].text().to_owned(),
            w.content(&job["status"]["stages"][0], "back").await,
        ));
    }
    analysed.sort();
    let as_is = std::fs::read(aes_zip).unwrap();
    let expected = [
        ("aes.zip", &as_is[..]),
        ("b", b"second"),
        ("c", b"third"),
        ("document.docx", &document),
        ("счёт.exe", b"first"),
    ];
    assert_eq!(analysed, expected.map(|(name, content)| (name.to_owned(), content.to_vec())));
}
