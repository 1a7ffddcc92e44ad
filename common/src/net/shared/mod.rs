//! Shared memory beside a stream between two processes of one host.
//!
//! A large message is encoded into a slot, and the stream carries only the slot's number. The
//! receiver's `bytes` fields point into the slot, which is free again when the last is dropped. A
//! message that finds no free slot takes the stream, so nothing ever waits for one.
//!
//! The worker makes the file with `memfd_create`. It has no name, so nothing is left after a kill,
//! and only those who may look into the worker's process can open it. It takes no room in /dev/shm.

mod mapping;

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use gradmill_proto::cluster as pb;
use prost::Message;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Resource, getrlimit};
use tonic::Status;

use self::mapping::{FILE_BYTES, Mapping, REQUEST_SLOTS, SECRET_AT, SLOTS};

/// What a worker tells a server of its file.
pub type Offer = pb::SharedMemory;

const NAME: &str = "gradmill";

/// A smaller message costs no more in the stream.
const SMALLEST_BYTES: usize = 16 << 10;

/// A message that can stand in for one in a slot.
pub trait Stowable: Message + Default {
    /// The slots of its direction.
    const SLOTS: std::ops::Range<usize>;

    /// Its field that names a slot.
    fn stowed(&mut self) -> &mut Option<pb::Stowed>;
}

impl Stowable for pb::Requests {
    const SLOTS: std::ops::Range<usize> = 0..REQUEST_SLOTS;

    fn stowed(&mut self) -> &mut Option<pb::Stowed> {
        &mut self.stowed
    }
}

impl Stowable for pb::Replies {
    const SLOTS: std::ops::Range<usize> = REQUEST_SLOTS..SLOTS;

    fn stowed(&mut self) -> &mut Option<pb::Stowed> {
        &mut self.stowed
    }
}

/// One stream's shared memory, once both ends have it.
#[derive(Debug, Clone, Default)]
pub struct SharedMemory(Arc<OnceLock<Arc<Mapping>>>);

/// The worker's file, until the server has answered. Dropping it closes the descriptor.
#[derive(Debug)]
pub struct Offered {
    mapping: Mapping,
    _file: File,
}

impl Offered {
    /// Makes a file, and what tells a server of it.
    pub fn new() -> io::Result<(Self, Offer)> {
        // Past this limit the kernel would kill the process.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < FILE_BYTES as u64) {
            return Err(io::Error::other("the size of files is limited"));
        }
        let file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        let secret: [u8; 16] = rand::random();
        file.set_permissions(Permissions::from_mode(0o600))?;
        file.set_len(FILE_BYTES as u64)?;
        file.write_all_at(&secret, SECRET_AT)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let (pid, descriptor) = (std::process::id(), file.as_raw_fd() as u32);
        let offer = Offer { pid, descriptor, secret: secret.to_vec().into() };
        Ok((Self { mapping: Mapping::new(&file)?, _file: file }, offer))
    }

    /// At the server's first answer: gives `memory` the file if it was accepted, or else frees it.
    pub fn settle(self, memory: &SharedMemory) {
        if self.mapping.is_accepted() {
            memory.0.get_or_init(|| Arc::new(self.mapping));
        }
    }
}

impl SharedMemory {
    /// The server's side. It fails unless the worker is on this host, and in sight.
    pub fn accept(Offer { pid, descriptor, secret }: &Offer) -> io::Result<Self> {
        let (path, foreign) =
            (format!("/proc/{pid}/fd/{descriptor}"), || io::Error::other("it is another file"));
        // On another host the numbers may mean anything, and merely opening a device has effects.
        if std::fs::read_link(&path)?.as_os_str() != &*format!("/memfd:{NAME} (deleted)") {
            return Err(foreign());
        }
        let (file, mut found) = (File::options().read(true).write(true).open(path)?, [0; 16]);
        file.read_exact_at(&mut found, SECRET_AT)?;
        let is_our_users = file.metadata()?.uid() == rustix::process::geteuid().as_raw();
        if !is_our_users || found != secret[..] {
            return Err(foreign());
        }
        let mapping = Mapping::new(&file)?;
        match mapping.accept() {
            true => Ok(Self(Arc::new(Arc::new(mapping).into()))),
            false => Err(io::Error::other("another stream has it")),
        }
    }

    /// Whether both ends have it.
    pub fn is_shared(&self) -> bool {
        self.0.get().is_some()
    }

    /// What to send for `message`.
    pub fn stow<M: Stowable>(&self, message: M) -> M {
        let Some(mapping) = self.0.get() else { return message };
        let length = message.encoded_len();
        let encode = |mut room: &mut [u8]| message.encode_raw(&mut room);
        let slot = (length >= SMALLEST_BYTES).then(|| mapping.fill(M::SLOTS, length, encode));
        let Some(slot) = slot.flatten() else { return message };
        let mut stand_in = M::default();
        *stand_in.stowed() = Some(pb::Stowed { slot: slot as u32, length: length as u32 });
        stand_in
    }

    /// Undoes [`stow`](Self::stow).
    pub fn fetch<M: Stowable>(&self, mut message: M) -> Result<M, Status> {
        let Some(pb::Stowed { slot, length }) = *message.stowed() else { return Ok(message) };
        let (slot, length) = (slot as usize, length as usize);
        let mapping = self.0.get().filter(|_| M::SLOTS.contains(&slot));
        let Some(loan) = mapping.and_then(|mapping| mapping.borrow(slot, length)) else {
            return Err(Status::invalid_argument("the stream has no such slot of shared memory"));
        };
        M::decode(Bytes::from_owner(loan))
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::mapping::{REPLY_SLOTS, SLOT_BYTES};
    use super::*;

    fn large(filler: u8) -> pb::Replies {
        let value = Some(vec![filler; SMALLEST_BYTES].into());
        let kind = Some(pb::reply::Kind::Bucket(pb::BucketReply { value, ..Default::default() }));
        pb::Replies { replies: vec![pb::Reply { kind }], ..Default::default() }
    }

    #[test]
    fn a_slot_is_reused_only_once_it_is_dropped_and_the_stream_takes_the_overflow() {
        let (worker, (offered, offer)) = (SharedMemory::default(), Offered::new().unwrap());
        assert_eq!(worker.stow(large(0)), large(0));
        let server = SharedMemory::accept(&offer).unwrap();
        offered.settle(&worker);
        let sent = Vec::from_iter((0..=REPLY_SLOTS as u8).map(|n| server.stow(large(n))));
        assert_eq!(sent.iter().position(|message| message.stowed.is_none()), Some(REPLY_SLOTS));
        let mut received =
            Vec::from_iter(sent.iter().map(|each| worker.fetch(each.clone()).unwrap()));
        received[3] = large(3);
        assert_eq!(server.stow(large(99)).stowed, sent[3].stowed);
        assert!(received.into_iter().eq((0..=REPLY_SLOTS as u8).map(large)));
    }

    #[test]
    fn only_the_offered_file_is_accepted_and_only_its_slots_are_read() {
        let (worker, (offered, offer)) = (SharedMemory::default(), Offered::new().unwrap());
        let path = format!("/proc/{}/fd/{}", offer.pid, offer.descriptor);
        assert_eq!(std::fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
        let other = File::open(std::env::current_exe().unwrap()).unwrap();
        for wrong in [
            Offer { secret: vec![0; 16].into(), ..offer.clone() },
            Offer { descriptor: other.as_raw_fd() as u32, ..offer.clone() },
            Offer { pid: u32::MAX, ..offer.clone() },
        ] {
            assert!(SharedMemory::accept(&wrong).is_err());
        }
        assert!(SharedMemory::accept(&offer).is_ok() && SharedMemory::accept(&offer).is_err());
        offered.settle(&worker);
        assert!(worker.is_shared());
        for (slot, length) in [(0, 1), (SLOTS, 1), (REQUEST_SLOTS, SLOT_BYTES + 1)] {
            let stowed = Some(pb::Stowed { slot: slot as u32, length: length as u32 });
            assert!(worker.fetch(pb::Replies { stowed, ..Default::default() }).is_err());
        }
    }
}
