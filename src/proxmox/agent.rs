//! Calls to the QEMU guest agent.

use super::config::Card;
use super::ownership::OwnedVm;
use super::replies::{self, Exit};
use super::tail::Tails;
use super::{Call, Cause, Client, Error, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;

/// What a request to Proxmox VE 8 may have, less room for a path.
const LONGEST_CONTENT: usize = 62 << 10;

/// Returns a length at which every part of `content` fits one `write_file`. Form encoding makes three bytes of a `+` or a `/`.
pub fn writable_length(content: &[u8]) -> usize {
    let encoded = BASE64_STANDARD.encode(content);
    let fits = encoded.len() + 2 * encoded.matches(['+', '/', '=']).count() <= LONGEST_CONTENT;
    if fits { content.len().max(1) } else { LONGEST_CONTENT / 4 - 2 }
}

impl Client {
    /// Calls the agent and returns its reply, with only the end of each long text.
    async fn ask_agent(
        &self,
        name: &'static str,
        method: Method,
        own: &OwnedVm,
        parameters: &[(&str, &str)],
    ) -> Result<Vec<u8>> {
        let path = ["nodes", &own.vm.node, "qemu", &own.vm.vmid.to_string(), "agent", name];
        let mut response = self.send(&Call { name, method, path: &path, parameters }).await?;
        let mut tails = Tails::default();
        while let Some(chunk) = response.chunk().await.map_err(Error::in_transit)? {
            if !tails.push(&chunk) {
                return Err(Error::unknown("the guest agent's reply is too large"));
            }
        }
        Ok(tails.into_json())
    }

    pub async fn ping(&self, own: &OwnedVm) -> Result<()> {
        replies::result(&self.ask_agent("ping", Method::POST, own, &[]).await?).map(drop)
    }

    /// Returns up to 16 pairs of IP and MAC address at which another machine could reach these cards, IPv4 first.
    pub async fn addresses(&self, own: &OwnedVm, cards: &[Card]) -> Result<Vec<(String, String)>> {
        replies::addresses(&self.ask_agent("network-get-interfaces", Method::GET, own, &[]).await?, cards)
    }

    /// Returns whether any of the guest's file systems that can be written is full.
    pub async fn is_disk_full(&self, own: &OwnedVm) -> Result<bool> {
        replies::is_disk_full(&self.ask_agent("get-fsinfo", Method::GET, own, &[]).await?)
    }

    /// Has the guest flush and freeze its file systems, and returns whether it froze any. The agent then runs nothing more.
    pub async fn freeze(&self, own: &OwnedVm) -> Result<bool> {
        match self.ask_agent("fsfreeze-freeze", Method::POST, own, &[]).await.and_then(|reply| replies::result(&reply))
        {
            // An earlier call has done it, and its reply was lost.
            Err(error) if error.is(Cause::Guest) && error.to_string().contains("frozen state") => Ok(true),
            count => Ok(count?.as_u64() > Some(0)),
        }
    }

    /// Starts a command in the guest, and returns its pid.
    pub async fn exec(&self, own: &OwnedVm, command: &[String], stdin: &[u8]) -> Result<i64> {
        let mut parameters: Vec<_> = command.iter().map(|word| ("command", word.as_str())).collect();
        // Proxmox makes one byte of each code point.
        let stdin: String = stdin.iter().copied().map(char::from).collect();
        parameters.extend((!stdin.is_empty()).then_some(("input-data", &*stdin)));
        replies::pid(&self.ask_agent("exec", Method::POST, own, &parameters).await.map_err(Error::or_garbled)?)
    }

    /// Replaces a file in the guest. Its folder must exist.
    pub async fn write_file(&self, own: &OwnedVm, file: &str, content: &[u8]) -> Result<()> {
        let parameters = [("file", file), ("content", &BASE64_STANDARD.encode(content)), ("encode", "0")];
        self.ask_agent("file-write", Method::POST, own, &parameters).await.map(drop)
    }

    /// Reads at most `limit` bytes of a file, from `offset` or else from its start, and returns whether it may have more.
    /// Proxmox VE 8 refuses an offset, and reads 16 MiB unless the file is shorter.
    pub async fn read_file(
        &self,
        own: &OwnedVm,
        file: &str,
        offset: Option<u64>,
        limit: usize,
    ) -> Result<(Vec<u8>, bool)> {
        let (path, count) =
            (["nodes", &own.vm.node, "qemu", &own.vm.vmid.to_string(), "agent", "file-read"], limit.to_string());
        let offset = offset.map(|offset| offset.to_string());
        let mut parameters = vec![("file", file)];
        parameters.extend(offset.iter().flat_map(|offset| [("offset", &**offset), ("count", &count)]));
        let call = Call { name: "file-read", method: Method::GET, path: &path, parameters: &parameters };
        let mut response = self.send(&call).await.map_err(Error::or_garbled)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(Error::in_transit)? {
            body.extend_from_slice(&chunk);
            // A byte can take six in JSON.
            if body.len() > limit * 6 + 1024 {
                return Err(replies::too_long());
            }
        }
        replies::file_piece(&body, limit)
    }

    /// Returns how a command ended, or `None` while it runs. The agent reports the end only once.
    pub async fn exec_status(&self, own: &OwnedVm, pid: i64) -> Result<Option<Exit>> {
        replies::exit(&self.ask_agent("exec-status", Method::GET, own, &[("pid", &pid.to_string())]).await?)
    }
}
