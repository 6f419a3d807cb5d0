//! The QEMU guest agent. Whatever it says comes from a guest that may run malware.

use super::qemu::Vm;
use super::tail::{Tails, text_tail};
use super::{Call, Client, Error, Result, data, error::brief, flag, number};
use reqwest::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::net::IpAddr;

#[derive(Debug)]
pub struct Exit {
    pub code: Option<i64>,
    pub signal: Option<i64>,
    pub stdout: String,
    pub stderr: String,
    pub truncated: bool,
}

impl Client {
    async fn ask_agent<T: DeserializeOwned>(
        &self,
        name: &'static str,
        method: Method,
        vm: &Vm,
        parameters: &[(&str, &str)],
    ) -> Result<T> {
        let path = ["nodes", &vm.node, "qemu", &vm.vmid.to_string(), "agent", name];
        let mut response = self.send(&Call { name, method, path: &path, parameters }).await?;
        let mut tails = Tails::default();
        while let Some(chunk) = response.chunk().await.map_err(Error::in_transit)? {
            if !tails.push(&chunk) {
                return Err(Error::Unknown("the guest agent's reply is too large".into()));
            }
        }
        data(&tails.into_json())
    }

    /// For these calls, an error inside the guest comes back as a success.
    async fn ask_for_result(&self, name: &'static str, method: Method, vm: &Vm) -> Result<Value> {
        let reply: Value = self.ask_agent(name, method, vm, &[]).await?;
        match reply["result"].get("error") {
            Some(error) => Err(Error::Refused { status: 500, message: brief(&format!("Agent error: {error}")) }),
            None => Ok(reply["result"].clone()),
        }
    }

    pub async fn ping(&self, vm: &Vm) -> Result<()> {
        self.ask_for_result("ping", Method::POST, vm).await.map(drop)
    }

    /// Up to 16 pairs of IP and MAC address that another machine could use, IPv4 first.
    pub async fn addresses(&self, vm: &Vm) -> Result<Vec<(String, String)>> {
        Ok(usable_addresses(&self.ask_for_result("network-get-interfaces", Method::GET, vm).await?))
    }

    /// Returns the pid.
    pub async fn exec(&self, vm: &Vm, command: &[String], stdin: &str) -> Result<i64> {
        #[derive(Deserialize)]
        struct Started {
            #[serde(deserialize_with = "number")]
            pid: Option<i64>,
        }
        let mut parameters: Vec<_> = command.iter().map(|word| ("command", word.as_str())).collect();
        parameters.extend((!stdin.is_empty()).then_some(("input-data", stdin)));
        let started: Started = self.ask_agent("exec", Method::POST, vm, &parameters).await?;
        started.pid.ok_or(Error::Unknown("the guest agent gave no pid".into()))
    }

    /// `None` while the command runs. The agent tells how it ended only once.
    pub async fn exec_status(&self, vm: &Vm, pid: i64) -> Result<Option<Exit>> {
        #[derive(Deserialize, Default)]
        #[serde(default, rename_all = "kebab-case")]
        struct Status {
            #[serde(deserialize_with = "flag")]
            exited: bool,
            #[serde(deserialize_with = "number")]
            exitcode: Option<i64>,
            #[serde(deserialize_with = "number")]
            signal: Option<i64>,
            out_data: String,
            err_data: String,
        }
        let status: Status = self.ask_agent("exec-status", Method::GET, vm, &[("pid", &pid.to_string())]).await?;
        let ((stdout, out_cut), (stderr, err_cut)) = (text_tail(&status.out_data), text_tail(&status.err_data));
        let exit = Exit { code: status.exitcode, signal: status.signal, stdout, stderr, truncated: out_cut || err_cut };
        Ok(status.exited.then_some(exit))
    }
}

fn usable_addresses(interfaces: &Value) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for interface in interfaces.as_array().into_iter().flatten() {
        let is_mac = |mac: &&str| mac.len() == 17 && mac.chars().all(|c| c.is_ascii_hexdigit() || c == ':');
        let mac = interface["hardware-address"].as_str().filter(is_mac).unwrap_or_default();
        let addresses = interface["ip-addresses"].as_array().into_iter().flatten();
        let ips = addresses.filter_map(|address| address["ip-address"].as_str()?.parse::<IpAddr>().ok());
        found.extend(ips.map(|ip| (ip.to_canonical(), mac)));
    }
    found.retain(|(ip, _)| {
        // Windows gives itself a link-local address while it waits for DHCP.
        let link_local = match ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        !(link_local || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
    });
    found.sort_by_key(|(ip, _)| ip.is_ipv6());
    found.into_iter().take(16).map(|(ip, mac)| (ip.to_string(), mac.to_lowercase())).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn only_well_formed_routable_addresses_get_through() {
        let interface = |mac, ips: &[&str]| {
            let ips: Vec<_> = ips.iter().map(|ip| json!({"ip-address": ip})).collect();
            json!({"hardware-address": mac, "ip-addresses": ips})
        };
        let reported = json!([
            interface("\u{1b}[2J", &["2001:db8::1", "127.0.0.1", "::ffff:127.0.0.1", "$(reboot)"]),
            interface("BC:24:11:00:00:01", &["169.254.1.1", "fe80::1%4", "fe80::1", "192.0.2.7"]),
            7,
        ]);
        let expected = [("192.0.2.7".to_owned(), "bc:24:11:00:00:01".to_owned()), ("2001:db8::1".into(), "".into())];
        assert_eq!(super::usable_addresses(&reported), expected);
    }
}
