//! The program under test, as a child process.

use std::net::SocketAddr;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;

use crate::process::{Process, lock};
use crate::{NAMESPACE, Stack};

/// A running `sandpool controller`. Dropping it kills it.
#[must_use = "dropping a controller kills it"]
pub struct Controller {
    pub http_addr: SocketAddr,
    pub webhook_addr: SocketAddr,
    pub(crate) process: Arc<Process>,
    http: reqwest::Client,
}

impl Stack {
    /// Starts a controller with short timers, and does not wait for it. Its settings are
    /// variables, so a flag in `extra_args` overrides them.
    pub fn controller(&self, extra_args: &[&str]) -> Controller {
        let (http_addr, webhook_addr) = (self.free_addr(), self.free_addr());
        let mut command = self.controller_command(http_addr, webhook_addr);
        command.args(extra_args);
        self.spawn_controller(command, http_addr, webhook_addr)
    }

    /// Starts a controller from a command that makes it listen on these addresses.
    pub fn spawn_controller(&self, command: Command, http_addr: SocketAddr, webhook_addr: SocketAddr) -> Controller {
        let mut logs = lock(&self.controller_logs);
        let log = self.dir.join(format!("controller-{}.log", logs.len() + 1));
        logs.push(log.clone());
        let http = reqwest::Client::builder()
            .no_proxy()
            // The client speaks plain HTTP, so it need not load the system's certificates.
            .tls_certs_only([])
            .pool_max_idle_per_host(0);
        Controller {
            http_addr,
            webhook_addr,
            process: Arc::new(Process::spawn(command, self.scratch.program_group(), log)),
            http: http.build().expect("cannot make an HTTP client"),
        }
    }

    pub fn controller_command(&self, http: SocketAddr, webhook: SocketAddr) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .arg("controller")
            .env_clear()
            .env("KUBECONFIG", &self.kubeconfig)
            .env("SANDPOOL_DATABASE_URL", &self.database_url)
            .env("SANDPOOL_NAMESPACE", NAMESPACE)
            .env("SANDPOOL_HTTP_ADDR", http.to_string())
            .env("SANDPOOL_WEBHOOK_ADDR", webhook.to_string())
            .env("SANDPOOL_RESYNC_SECONDS", "1")
            .env("SANDPOOL_CLONE_SETTLE_SECONDS", "2")
            .env("SANDPOOL_VMID_REST_SECONDS", "0");
        command
    }
}

impl Controller {
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Returns all that the controller has printed, across restarts.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Sends SIGKILL and waits for the process to go.
    pub fn kill(&self) {
        self.process.kill();
    }

    /// Returns a function that [kills](Self::kill) the controller from any thread, even after a restart.
    pub fn killer(&self) -> impl Fn() + Send + Sync + 'static + use<> {
        let process = Arc::clone(&self.process);
        move || process.kill()
    }

    pub fn freeze(&self) {
        self.process.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.process.signal(Signal::CONT);
    }

    /// Sends SIGTERM and waits for the controller to exit.
    pub async fn terminate(&self) -> ExitStatus {
        self.process.signal(Signal::TERM);
        self.exited().await
    }

    pub async fn exited(&self) -> ExitStatus {
        self.process.exited().await
    }

    /// Kills the controller and starts the same command again, without waiting for it to be ready.
    pub fn restart(&mut self) {
        self.process.restart();
    }

    pub async fn ready(&self) {
        let probe = async || self.get("/readyz", 5).await.ok();
        let what = "the controller to be ready";
        self.process.until(what, probe).await;
    }

    pub async fn metrics(&self) -> String {
        let metrics = self.get("/metrics", 30).await;
        metrics.unwrap_or_else(|error| panic!("cannot read the metrics: {error:?}"))
    }

    /// Returns whether the controller's metrics say that it leads. No answer within a second counts as no.
    pub async fn is_leader(&self) -> bool {
        let metrics = self.get("/metrics", 1).await.unwrap_or_default();
        metrics.lines().any(|line| line == "sandpool_leader 1")
    }

    async fn get(&self, path: &str, seconds: u64) -> reqwest::Result<String> {
        let request = self.http.get(format!("http://{}{path}", self.http_addr));
        let response = request.timeout(Duration::from_secs(seconds)).send().await?;
        response.error_for_status()?.text().await
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        // A function from `killer` may still share the process, so dropping the `Arc` would not end it.
        self.kill();
    }
}
