//! Downloads, from a server of the test's own.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::{fs, thread};

use anyhow::Result;
use tempfile::TempDir;

use super::assert_refused;
use crate::hub::{File, Hub, Model};

const MODEL: Model = Model {
    name: "owner/tiny",
    revision: "0123abc",
    files: &[File {
        name: "file",
        size: 3,
        sha256: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    }],
};
const PLACE: &str = "models--owner--tiny/snapshots/0123abc/file";
const GOOD: &str = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc";
const HALF: &str = "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\na";

/// A server on the loopback interface, and an empty `HF_HOME`.
struct Site {
    endpoint: String,
    requests: Receiver<String>,
    home: TempDir,
}

impl Site {
    fn new(answer: impl Into<String>) -> Result<Self> {
        Self::on("127.0.0.1", answer)
    }

    /// Gives `answer` to the first request, and then says nothing until the client hangs up.
    fn on(host: &str, answer: impl Into<String>) -> Result<Self> {
        let (listener, answer) = (TcpListener::bind((host, 0))?, answer.into());
        let endpoint = format!("http://{host}:{}/", listener.local_addr()?.port());
        let (sender, requests) = mpsc::channel();
        thread::spawn(move || -> Result<u64> {
            let mut client = BufReader::new(listener.accept()?.0);
            let mut request = String::new();
            while client.read_line(&mut request)? > "\r\n".len() {}
            sender.send(request.to_lowercase())?;
            client.get_mut().write_all(answer.as_bytes())?;
            Ok(io::copy(&mut client, &mut io::sink())?)
        });
        Ok(Self {
            endpoint,
            requests,
            home: tempfile::tempdir()?,
        })
    }

    fn download(&self, variables: &[(&str, &str)]) -> Result<PathBuf> {
        let lookup = |name: &str| match name {
            "HF_ENDPOINT" => Some(self.endpoint.clone().into()),
            "HF_HOME" => Some(self.home.path().into()),
            _ => (variables.iter().find(|(key, _)| *key == name)).map(|(_, value)| value.into()),
        };
        Hub::new(lookup, None)?.cached(&MODEL, "file")
    }

    fn is_clean(&self) -> Result<bool> {
        Ok(fs::read_dir(&self.home)?.next().is_none())
    }
}

#[test]
fn the_pinned_revision_is_downloaded_once_into_hf_home() -> Result<()> {
    let site = Site::new(GOOD)?;
    let path = site.download(&[("HF_TOKEN", ""), ("HF_HUB_OFFLINE", "0")])?;
    assert_eq!(path, site.home.path().join("hub").join(PLACE));
    assert_eq!(fs::read(&path)?, b"abc");
    assert_eq!(fs::read_dir(path.with_file_name(""))?.count(), 1);
    let request = site.requests.try_recv()?;
    assert!(request.starts_with("get /owner/tiny/resolve/0123abc/file "));
    assert!(!request.contains("authorization"), "{request}");
    // The server answers only once.
    assert_eq!(site.download(&[])?, path);
    assert_eq!(site.download(&[("HF_HUB_OFFLINE", "1")])?, path);
    Ok(())
}

#[test]
fn a_damaged_copy_in_hf_hub_cache_is_replaced() -> Result<()> {
    let (site, cache) = (Site::new(GOOD)?, tempfile::tempdir()?);
    let path = cache.path().join(PLACE);
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(&path, "abd")?;
    site.download(&[("HF_HUB_CACHE", &cache.path().to_string_lossy())])?;
    assert_eq!(fs::read(path)?, b"abc");
    assert!(site.is_clean()?);
    Ok(())
}

#[test]
fn offline_nothing_is_requested() -> Result<()> {
    let site = Site::new(GOOD)?;
    for value in ["1", "True"] {
        let result = site.download(&[("HF_HUB_OFFLINE", value)]);
        assert_refused(result, "HF_HUB_OFFLINE");
    }
    assert!(site.requests.try_recv().is_err());
    Ok(())
}

#[test]
fn the_token_goes_to_the_hub_but_not_to_another_host() -> Result<()> {
    let storage = Site::on("localhost", GOOD)?;
    let hub = Site::new(format!(
        "HTTP/1.1 302 Found\r\nLocation: {}blob\r\nContent-Length: 0\r\n\r\n",
        storage.endpoint
    ))?;
    hub.download(&[("HF_TOKEN", "made-up\n")])?;
    let header = "authorization: bearer made-up\r\n";
    assert!(hub.requests.try_recv()?.contains(header));
    assert!(!storage.requests.try_recv()?.contains("made-up"));
    Ok(())
}

#[test]
fn an_answer_that_is_not_the_file_is_refused_and_not_kept() -> Result<()> {
    for (answer, words) in [
        // With no length, this page has no end.
        ("200 OK\r\n\r\n<html>Please log in", "not the file"),
        ("200 OK\r\nContent-Length: 3\r\n\r\nabd", "not the file"),
        ("200 OK\r\nContent-Length: 4\r\n\r\nabcd", "not the file"),
        ("200 OK\r\nContent-Length: 0\r\n\r\n", "not the file"),
        ("401 Unauthorized\r\nContent-Length: 0\r\n\r\n", "HF_TOKEN"),
        ("404 Not Found\r\nContent-Length: 0\r\n\r\n", "404"),
    ] {
        let site = Site::new(format!("HTTP/1.1 {answer}"))?;
        assert_refused(site.download(&[]), words);
        assert!(site.is_clean()?);
    }
    Ok(())
}

#[test]
fn a_server_that_stalls_times_out() -> Result<()> {
    for answer in ["", HALF] {
        let site = Site::new(answer)?;
        let result = site.download(&[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
        assert_refused(result, "timeout");
        assert!(site.is_clean()?);
    }
    let result = Site::new(GOOD)?.download(&[("HF_HUB_DOWNLOAD_TIMEOUT", "soon")]);
    assert_refused(result, "HF_HUB_DOWNLOAD_TIMEOUT");
    Ok(())
}

/// Ctrl-C runs no destructor, so only what was never written is sure to be gone.
#[test]
fn nothing_is_on_disk_while_a_download_runs() -> Result<()> {
    let site = Site::new(HALF)?;
    let home = site.home.path().to_owned();
    let client = thread::spawn(move || site.download(&[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]).is_err());
    while !client.is_finished() {
        assert_eq!(fs::read_dir(&home).map_or(0, Iterator::count), 0);
        thread::sleep(std::time::Duration::from_millis(20));
    }
    assert_eq!(client.join().ok(), Some(true));
    Ok(())
}
