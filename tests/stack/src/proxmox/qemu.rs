//! One real guest: a qcow2 overlay on the small template of `scripts/build-guest` or on the tools image, and a QEMU that boots it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::agent::Answer;
use super::disks::Attached;
use super::guest::{Guest, Runs};
use super::machines::Host;
use crate::process::{Process, lock};

/// QEMU's hardware options. The card leads only to the simulator's switch, and every socket is a file.
const HARDWARE: &str = "-nodefaults -no-user-config -vga std -display none -vnc unix:vnc,password=on
    -drive file=disk.qcow2,if=virtio,cache=unsafe -drive if=none,id=drive-ide2,media=cdrom
    -device ide-cd,id=ide2,bus=ide.1,drive=drive-ide2
    -netdev dgram,id=net0,local.type=unix,local.path=card,remote.type=unix,remote.path=port
    -object filter-dump,id=dump,netdev=net0,file=packets
    -chardev file,id=serial,path=serial,append=on -serial chardev:serial -qmp unix:monitor,server=on,wait=off
    -device virtio-serial -chardev socket,id=agent,path=agent,server=on,wait=off
    -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0";

/// The guest kernel's options. All but the first three only shorten the boot.
const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0 no_timer_check tsc=reliable";

/// The folder of the template and of QEMU, if `scripts/guests.sh` could make it.
pub fn image() -> Option<PathBuf> {
    let folder = std::env::var_os("SANDPOOL_GUESTS").expect("scripts/test and scripts/demo set SANDPOOL_GUESTS");
    (!folder.is_empty()).then(|| folder.into())
}

/// Returns whether KVM works. Some sandboxes offer a `/dev/kvm` that runs nothing, on a processor that cannot virtualise.
pub fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"))
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

pub struct Machine {
    image: PathBuf,
    /// The machine's own folder.
    home: Host,
    qemu: Mutex<Option<Process>>,
    /// The agent's socket takes one client at a time.
    agent_lock: tokio::sync::Mutex<()>,
}

impl Machine {
    pub fn create(host: &Host, guest: &Guest) -> Self {
        let image = image().expect("real guests were left out");
        let template = match guest.runs {
            Runs::ToolsImage => {
                std::env::var_os("SANDPOOL_TOOLS_IMAGE").expect("scripts/guests.sh names the tools image").into()
            }
            _ => image.join("template.qcow2"),
        };
        let home = Host { dir: host.dir.join(format!("vm-{}", guest.instance)), ..*host };
        fs::create_dir(&home.dir).expect("cannot create a guest's folder");
        let mut overlay = home.command(image.join("bin/qemu-img"));
        overlay.args(["create", "-f", "qcow2", "-F", "qcow2", "-b"]).arg(template).arg("disk.qcow2");
        let made = overlay.output().expect("cannot run qemu-img");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        Self { image, home, qemu: Mutex::default(), agent_lock: Default::default() }
    }

    pub fn folder(&self) -> &Path {
        &self.home.dir
    }

    pub fn disk(&self) -> PathBuf {
        self.home.dir.join("disk.qcow2")
    }

    pub fn start(&self, guest: &Guest, attached: &[Attached]) {
        let mut qemu = self.home.command(self.image.join("bin/qemu-system-x86_64"));
        qemu.args(["-accel", if has_kvm() { "kvm" } else { "tcg" }]).args(HARDWARE.split_whitespace());
        qemu.args(["-m", &guest.memory().to_string()]);
        qemu.args(["-device", &format!("virtio-net-pci,id=nic0,netdev=net0,romfile=,mac={}", guest.mac())]);
        for firmware in ["debian/usr/share/qemu", "debian/usr/share/seabios"] {
            qemu.arg("-L").arg(self.image.join(firmware));
        }
        if guest.runs == Runs::Qemu {
            qemu.args(["-append", &format!("{KERNEL_OPTIONS} guest_address=192.0.2.{}/24", 1 + guest.instance % 254)]);
            qemu.arg("-kernel").arg(self.image.join("kernel")).arg("-initrd").arg(self.image.join("initrd"));
        }
        for [backend, device] in attached.iter().map(backend_and_device) {
            qemu.args(["-blockdev", &backend.to_string(), "-device", &device.to_string()]);
        }
        *lock(&self.qemu) = Some(Process::spawn(qemu, self.home.group, self.home.dir.join("qemu.log")));
    }

    pub async fn hot_plug(&self, disk: &Attached) -> Result<(), String> {
        for (command, arguments) in ["blockdev-add", "device_add"].into_iter().zip(backend_and_device(disk)) {
            self.ask_monitor(&json!({"execute": command, "arguments": arguments})).await?;
        }
        Ok(())
    }

    pub fn stop(&self) {
        lock(&self.qemu).take();
    }

    pub fn has_halted(&self) -> bool {
        lock(&self.qemu).as_ref().is_some_and(|qemu| qemu.status().is_some())
    }

    /// Stops the guest and removes its disk. What it wrote to its serial port stays, for tests to read.
    pub fn destroy(&self) {
        self.stop();
        fs::remove_file(self.disk()).expect("cannot remove a guest's disk");
    }

    /// Sends a command to the agent, and waits for ever if the agent is silent. Returns `None` if QEMU goes.
    pub async fn ask_agent(&self, command: &Value) -> Option<Answer> {
        let _guard = self.agent_lock.lock().await;
        let mut socket = self.connect("agent").await?;
        // Answers to calls that gave up may come first, and the agent may be in the middle of reading one.
        let id = fastrand::u32(..);
        let sync = json!({"execute": "guest-sync", "arguments": {"id": id}});
        socket.write_all(&[b"\xff", format!("{sync}\n").as_bytes()].concat()).await.ok()?;
        while read_answer(&mut socket).await? != Ok(id.into()) {}
        exchange(&mut socket, command).await
    }

    /// Runs a command of QEMU's own.
    pub async fn ask_monitor(&self, command: &Value) -> Answer {
        let dialogue = async {
            let mut socket = self.connect("monitor").await?;
            exchange(&mut socket, &json!({"execute": "qmp_capabilities"})).await?.ok()?;
            exchange(&mut socket, command).await
        };
        let answer = tokio::time::timeout(Duration::from_secs(30), dialogue).await;
        answer.ok().flatten().unwrap_or(Err("QEMU does not answer".into()))
    }

    pub async fn connect(&self, socket: &str) -> Option<BufReader<UnixStream>> {
        while lock(&self.qemu).is_some() {
            match UnixStream::connect(self.home.dir.join(socket)).await {
                Ok(stream) => return Some(BufReader::new(stream)),
                // QEMU has yet to listen.
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
        None
    }
}

/// Describes a disk to QEMU. Proxmox's QEMU takes no lock on an image.
fn backend_and_device(Attached { place, file, serial, is_read_only }: &Attached) -> [Value; 2] {
    let file = json!({"driver": "file", "filename": file, "locking": "off"});
    [
        json!({"driver": "qcow2", "node-name": format!("drive-{place}"), "read-only": is_read_only, "file": file}),
        json!({"driver": "virtio-blk-pci", "id": format!("disk-{place}"), "drive": format!("drive-{place}"), "serial": serial}),
    ]
}

async fn exchange(socket: &mut BufReader<UnixStream>, command: &Value) -> Option<Answer> {
    socket.write_all(format!("{command}\n").as_bytes()).await.ok()?;
    read_answer(socket).await
}

/// Reads the next answer, passing over greetings, events and the remains of earlier answers.
async fn read_answer(socket: &mut BufReader<UnixStream>) -> Option<Answer> {
    loop {
        let mut line = Vec::new();
        socket.read_until(b'\n', &mut line).await.ok().filter(|length| *length > 0)?;
        let mut message: Value = serde_json::from_slice(&line).unwrap_or_default();
        if let Some(returned) = message.get_mut("return") {
            return Some(Ok(returned.take()));
        }
        if let Some(error) = message["error"]["desc"].as_str() {
            return Some(Err(error.into()));
        }
    }
}
