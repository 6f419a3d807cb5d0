//! A leased VM's screen. It needs no agent, and shows a paused VM too.

use crate::model::reasons::Class;
use crate::model::timing::backoff;
use crate::proxmox::ownership::{Found, OwnedVm};
use crate::proxmox::qemu::Power;
use crate::proxmox::{self, Cause, Client, Delivery};
use crate::store::phases::Lease;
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
pub enum ScreenError {
    /// The VM is gone or has no display, so trying again would not help.
    #[error("{0}")]
    Absent(String),
    #[error("{}", .0.in_plain_words())]
    Proxmox(#[from] proxmox::Error),
    #[error("cannot read the screen: {0}")]
    Display(#[from] io::Error),
}

impl ScreenError {
    /// Returns how often to retry. A screen that others are opening gets more tries, since they will be done in time.
    fn retries(&self) -> u32 {
        match self {
            Self::Proxmox(error) if error.is(Cause::Busy) => 3 * RETRIES,
            Self::Proxmox(error) if error.class() == Class::Transient && error.delivery != Delivery::NotSent => RETRIES,
            Self::Display(error) if !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::TimedOut) => RETRIES,
            _ => 0,
        }
    }
}

/// Access to the screen of one lease's VM, and never of a later VM on the same vmid.
pub struct Display<'a> {
    pub client: &'a Client,
    pub installation: Uuid,
    pub lease: &'a Lease,
}

/// Takes screenshots over one connection, since each new connection costs Proxmox a task.
#[derive(Default)]
pub struct ScreenReader(Option<Screen<Stream>>);

async fn retry<T, F: Future<Output = Result<T, ScreenError>>>(attempt: impl Fn() -> F) -> Result<T, ScreenError> {
    let mut failures = 0;
    loop {
        match attempt().await {
            Err(error) if failures < error.retries() => failures += 1,
            done => return done,
        }
        // Two replicas that spoil each other's ticket must not try again in step.
        tokio::time::sleep(backoff(failures, Duration::from_secs(1)).mul_f64(0.5 + fastrand::f64())).await;
    }
}

impl Display<'_> {
    async fn prove(&self) -> Result<OwnedVm, ScreenError> {
        let Lease { vmid, node, vm_token, .. } = self.lease;
        match self.client.inspect(self.installation, *vmid, *vm_token, node).await? {
            Found::Ours(own) => Ok(own),
            _ => Err(ScreenError::Absent(format!("VM {vmid} is gone"))),
        }
    }

    /// Opens an RFB session and logs in, with retries.
    pub async fn open(&self) -> Result<Stream, ScreenError> {
        retry(|| self.connect()).await
    }

    /// Opens a session, which belongs to one QEMU process. So if the VM is ours before and after, the session stays ours.
    async fn connect(&self) -> Result<Stream, ScreenError> {
        let own = self.prove().await?;
        if !own.config.has_display() {
            return Err(ScreenError::Absent(format!(
                "VM {} has no display; give its template one: qm set TEMPLATE --vga std",
                own.vm.vmid
            )));
        }
        let stream = self.client.display(&own).await;
        self.prove().await?;
        // Proxmox refuses the display of a VM that is off as it would in an outage.
        if stream.is_err() && matches!(self.client.power(&own.vm).await, Ok(Power::Off)) {
            return Err(ScreenError::Absent("the VM is powered off".into()));
        }
        Ok(stream?)
    }
}

impl ScreenReader {
    /// Returns a PNG of the screen as it is now.
    pub async fn screenshot(&mut self, display: &Display<'_>) -> Result<Vec<u8>, ScreenError> {
        let earlier = match self.0.take() {
            Some(screen) => capture_png(screen).await.ok(),
            None => None,
        };
        let (screen, png) = match earlier {
            Some(shot) => shot,
            None => retry(|| async { Ok(capture_png(Screen::open(display.connect().await?).await?).await?) }).await?,
        };
        self.0 = Some(screen);
        Ok(png)
    }
}

async fn capture_png(mut screen: Screen<Stream>) -> io::Result<(Screen<Stream>, Vec<u8>)> {
    let _guard = PICTURES.acquire().await;
    let picture = screen.capture().await?;
    Ok((screen, tokio::task::spawn_blocking(move || picture.png()).await??))
}
