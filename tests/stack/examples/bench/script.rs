//! What a script with a Proxmox token would do to one VM, with no checks and no records.

use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::{Certificate, Method, RequestBuilder, header};
use serde_json::Value;
use stack::manifests::Manifest;
use stack::proxmox::{Asked, Call, Proxmox, TOKEN_ID, TOKEN_SECRET};

const POLL: Duration = Duration::from_millis(10);

pub struct Script {
    http: reqwest::Client,
    url: String,
    vmid: u32,
}

impl Script {
    pub fn new(proxmox: &Proxmox, vmid: u32) -> Result<Self> {
        let http = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(60));
        let http = http.tls_certs_only([Certificate::from_pem(proxmox.ca_pem().as_bytes())?]);
        Ok(Self { http: http.build()?, url: proxmox.url(), vmid })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        request.header(header::AUTHORIZATION, format!("PVEAPIToken={TOKEN_ID}={TOKEN_SECRET}"))
    }

    /// Calls the endpoint whose path is the VM's path followed by `tail`.
    pub async fn call(&self, method: Method, tail: &str, parameters: &[(&str, &str)]) -> Result<Value> {
        let request = self.request(method.clone(), &format!("/api2/json/nodes/pve1/qemu/{}{tail}", self.vmid));
        data(if method == Method::POST { request.form(parameters) } else { request.query(parameters) }).await
    }

    async fn finish(&self, task: Value) -> Result<()> {
        loop {
            let status = self.request(Method::GET, &format!("/api2/json/nodes/pve1/tasks/{}/status", task.text()));
            match data(status).await?["exitstatus"].as_str() {
                Some("OK") => return Ok(()),
                Some(failure) => anyhow::bail!("{failure}"),
                None => tokio::time::sleep(POLL).await,
            }
        }
    }

    async fn join(&self, started: Value) -> Result<()> {
        loop {
            tokio::time::sleep(POLL).await;
            let status = self.call(Method::GET, "/agent/exec-status", &[("pid", &started["pid"].to_string())]).await?;
            if status["exited"] == 1 {
                ensure!(status["exitcode"] == 0, "{status}");
                return Ok(());
            }
        }
    }

    pub async fn shell(&self, line: &str) -> Result<()> {
        let command = ["sh", "-c", line].map(|word| ("command", word));
        self.join(self.call(Method::POST, "/agent/exec", &command).await?).await
    }

    pub async fn stop(&self) -> Result<()> {
        self.finish(self.call(Method::POST, "/status/stop", &[]).await?).await
    }

    /// Replaces the VM with a new clone, and waits for its agent.
    pub async fn renew(&self, template: u32) -> Result<()> {
        self.stop().await?;
        self.finish(self.call(Method::DELETE, "", &[]).await?).await?;
        let clone = self.request(Method::POST, &format!("/api2/json/nodes/pve1/qemu/{template}/clone"));
        self.finish(data(clone.form(&[("newid", self.vmid)])).await?).await?;
        self.finish(self.call(Method::POST, "/status/start", &[]).await?).await?;
        stack::until("the agent", async || self.call(Method::POST, "/agent/ping", &[]).await.ok()).await;
        Ok(())
    }

    /// Makes the calls that the controller made for a job on this vmid, up to the VM's stop. It does its own polling.
    pub async fn repeat(&self, transcript: &[Asked]) -> Result<()> {
        let before_the_stop = transcript.iter().take_while(|asked| asked.call != Call::Stop);
        let own = before_the_stop.filter(|asked| asked.vmid == Some(self.vmid) || asked.call == Call::Upload);
        for Asked { call, head, body, .. } in
            own.filter(|asked| !matches!(asked.call, Call::TaskStatus | Call::ExecStatus))
        {
            let request = self.request(head.method.clone(), &head.uri.to_string());
            let request = head
                .headers
                .get(header::CONTENT_TYPE)
                .into_iter()
                .fold(request, |request, kind| request.header(header::CONTENT_TYPE, kind));
            match call {
                Call::Upload => self.finish(data(request.body(body.clone())).await?).await?,
                Call::Exec => self.join(data(request.body(body.clone())).await?).await?,
                // The recorded digest is cut off, since it belongs to the config of the VM that the controller used.
                _ => {
                    drop(data(request.body(str::from_utf8(body)?.split("&digest=").take(1).collect::<String>())).await?)
                }
            }
        }
        Ok(())
    }
}

async fn data(request: RequestBuilder) -> Result<Value> {
    let response = request.send().await?;
    ensure!(response.status().is_success(), "{}", response.text().await?);
    Ok(response.json::<Value>().await?["data"].take())
}
