//! A leased VM's screen. It needs no agent, and shows a paused VM too.

use crate::fleet::ownership::{Own, inspect};
use crate::model::pace::backoff;
use crate::model::reasons::Class;
use crate::proxmox::{self, Cause, Client, Fate};
use crate::store::stages::Lease;
use crate::wire::{screen::Screen, websocket::Stream};
use std::io::{self, ErrorKind};
use std::time::Duration;
use tokio::sync::Semaphore;
use uuid::Uuid;

const RETRIES: u32 = 4;
/// Bounds the memory that pictures take, however many guests there are.
static PICTURES: Semaphore = Semaphore::const_new(2);

/// Why a screen cannot be seen.
#[derive(Debug, thiserror::Error)]
pub enum Unseen {
    /// Trying again would not help.
    #[error("{0}")]
    Absent(String),
    #[error("{}", .0.in_plain_words())]
    Proxmox(#[from] proxmox::Error),
    #[error("cannot read the screen: {0}")]
    Display(#[from] io::Error),
}

impl Unseen {
    /// A contest for the screen ends once the others have had their turns.
    fn retries(&self) -> u32 {
        match self {
            Self::Proxmox(error) if error.is(Cause::Busy) => 3 * RETRIES,
            _ if self.may_pass() => RETRIES,
            _ => 0,
        }
    }

    fn may_pass(&self) -> bool {
        match self {
            Self::Absent(_) => false,
            Self::Proxmox(error) => error.class() == Class::Transient && error.fate != Fate::NotSent,
            Self::Display(error) => !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::TimedOut),
        }
    }
}

/// The way to the screen of one lease's VM, and never of the vmid's next.
pub struct Display<'a> {
    pub client: &'a Client,
    pub installation: Uuid,
    pub lease: &'a Lease,
}

/// Takes pictures over one connection, since each costs Proxmox a task.
#[derive(Default)]
pub struct Camera(Option<Screen<Stream>>);

async fn persist<T, F: Future<Output = Result<T, Unseen>>>(attempt: impl Fn() -> F) -> Result<T, Unseen> {
    let mut failures = 0;
    loop {
        match attempt().await {
            Err(unseen) if failures < unseen.retries() => failures += 1,
            done => return done,
        }
        // Two replicas that spoil each other's ticket must not try again in step.
        tokio::time::sleep(backoff(failures, Duration::from_secs(1)).mul_f64(0.5 + fastrand::f64())).await;
    }
}

impl Display<'_> {
    async fn prove(&self) -> Result<Own, Unseen> {
        let Lease { vmid, node, vm_token, .. } = self.lease;
        let found = inspect(self.client, self.installation, *vmid, node).await?;
        found.expect(*vmid, *vm_token).map_err(|_| Unseen::Absent(format!("VM {vmid} is gone")))
    }

    /// An RFB session that has been logged in to.
    pub async fn open(&self) -> Result<Stream, Unseen> {
        persist(|| self.connect()).await
    }

    /// A session belongs to one QEMU process. So if the VM is ours before and after, it stays ours.
    async fn connect(&self) -> Result<Stream, Unseen> {
        let Own { vm, config, .. } = self.prove().await?;
        if !config.has_display() {
            return Err(Unseen::Absent(format!(
                "VM {} has no display; give its template one: qm set TEMPLATE --vga std",
                vm.vmid
            )));
        }
        let stream = self.client.display(&vm).await;
        self.prove().await?;
        Ok(stream?)
    }
}

impl Camera {
    /// A PNG of the screen as it is now.
    pub async fn shoot(&mut self, display: &Display<'_>) -> Result<Vec<u8>, Unseen> {
        let earlier = match self.0.take() {
            Some(screen) => develop(screen).await.ok(),
            None => None,
        };
        let (screen, png) = match earlier {
            Some(shot) => shot,
            None => persist(|| async { Ok(develop(Screen::open(display.connect().await?).await?).await?) }).await?,
        };
        self.0 = Some(screen);
        Ok(png)
    }
}

async fn develop(mut screen: Screen<Stream>) -> io::Result<(Screen<Stream>, Vec<u8>)> {
    let _turn = PICTURES.acquire().await;
    let picture = screen.capture().await?;
    Ok((screen, tokio::task::spawn_blocking(move || picture.png()).await??))
}
