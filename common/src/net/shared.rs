//! Shared memory beside a stream between two processes of one host.
//!
//! A large message is encoded into a slot, and the stream carries only the slot's number. The
//! receiver's `bytes` fields point into the slot, which is free again when the last is dropped. A
//! message that finds no free slot takes the stream, so nothing ever waits for one.
//!
//! The worker makes the file with `memfd_create`. It has no name, so nothing is left after a kill,
//! and only those who may look into the worker's process can open it. It takes no room in /dev/shm.
#![allow(unsafe_code)]

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use gradmill_proto::cluster as pb;
use memmap2::MmapRaw;
use prost::Message;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use rustix::process::{Resource, getrlimit};
use tonic::Status;

/// What a worker tells a server of its file.
pub type Offer = pb::SharedMemory;

const NAME: &str = "gradmill";

/// A smaller message costs no more in the stream.
const SMALLEST_BYTES: usize = 16 << 10;

/// A full batch and one more slice. Only the pages that are used take memory.
const SLOT_BYTES: usize = 3 << 19;

/// A server keeps a push until its round closes, but a worker is soon done with a reply.
const REQUEST_SLOTS: usize = 128;
const REPLY_SLOTS: usize = 48;
const SLOTS: usize = REQUEST_SLOTS + REPLY_SLOTS;

/// The first page has a byte for each slot that says whether it is taken, then one that the server
/// sets once it has opened the file, and then the secret.
const HEADER_BYTES: usize = 4096;
const ACCEPTED: usize = SLOTS;
const SECRET_AT: u64 = ACCEPTED as u64 + 1;
const FILE_BYTES: usize = HEADER_BYTES + SLOTS * SLOT_BYTES;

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

#[derive(Debug)]
struct Mapping(MmapRaw);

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
        if self.mapping.flag(ACCEPTED).load(Ordering::Acquire) != 0 {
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
        // Touching a page that a file has lost would kill this process.
        let is_whole = fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            && file.metadata()?.len() == FILE_BYTES as u64;
        let is_our_users = file.metadata()?.uid() == rustix::process::geteuid().as_raw();
        if !is_whole || !is_our_users || found != secret[..] {
            return Err(foreign());
        }
        let mapping = Mapping::new(&file)?;
        match mapping.flag(ACCEPTED).swap(1, Ordering::AcqRel) {
            0 => Ok(Self(Arc::new(Arc::new(mapping).into()))),
            _ => Err(io::Error::other("another stream has it")),
        }
    }

    /// Whether both ends have it.
    pub fn is_shared(&self) -> bool {
        self.0.get().is_some()
    }

    /// What to send for `message`. The lowest free slot is the likeliest to be in cache.
    pub fn stow<M: Stowable>(&self, message: M) -> M {
        let Some(mapping) = self.0.get() else { return message };
        let length = message.encoded_len();
        let take = |&slot: &usize| {
            let flag = mapping.flag(slot);
            flag.load(Ordering::Relaxed) == 0 && flag.swap(1, Ordering::Acquire) == 0
        };
        let fits = (SMALLEST_BYTES..=SLOT_BYTES).contains(&length);
        let Some(slot) = fits.then(|| M::SLOTS.into_iter().find(take)).flatten() else {
            return message;
        };
        // SAFETY: the bytes are within the slot. Its flag has just given it to this thread, and the
        // receiver looks at it only once the stream has brought its number.
        let mut room = unsafe { std::slice::from_raw_parts_mut(mapping.slot(slot), length) };
        message.encode_raw(&mut room);
        let mut stand_in = M::default();
        *stand_in.stowed() = Some(pb::Stowed { slot: slot as u32, length: length as u32 });
        stand_in
    }

    /// Undoes [`stow`](Self::stow).
    pub fn fetch<M: Stowable>(&self, mut message: M) -> Result<M, Status> {
        let Some(pb::Stowed { slot, length }) = *message.stowed() else { return Ok(message) };
        let (slot, length) = (slot as usize, length as usize);
        let Some(mapping) =
            self.0.get().cloned().filter(|_| M::SLOTS.contains(&slot) && length <= SLOT_BYTES)
        else {
            return Err(Status::invalid_argument("the stream has no such slot of shared memory"));
        };
        M::decode(Bytes::from_owner(Loan { mapping, slot, length }))
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

impl Mapping {
    fn new(file: &File) -> io::Result<Self> {
        // Many of these would crowd out the program's own allocations.
        if getrlimit(Resource::As).current.is_some() {
            return Err(io::Error::other("the address space is limited"));
        }
        MmapRaw::map_raw(file).map(Self)
    }

    fn flag(&self, index: usize) -> &AtomicU8 {
        assert!(index <= ACCEPTED);
        // SAFETY: the byte is in the header, where both sides use it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.0.as_mut_ptr().add(index)) }
    }

    fn slot(&self, slot: usize) -> *mut u8 {
        assert!(slot < SLOTS);
        self.0.as_mut_ptr().wrapping_add(HEADER_BYTES + slot * SLOT_BYTES)
    }
}

/// A slot that has been received.
struct Loan {
    mapping: Arc<Mapping>,
    slot: usize,
    length: usize,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `fetch` has checked the bounds, and the file cannot shrink. The sender leaves the
        // slot alone until its flag is cleared. It is trusted with that, being one of our own user.
        unsafe { std::slice::from_raw_parts(self.mapping.slot(self.slot), self.length) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.mapping.flag(self.slot).store(0, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn large(filler: u8) -> pb::Replies {
        let value = Some(vec![filler; SMALLEST_BYTES].into());
        let kind = Some(pb::reply::Kind::Slice(pb::SliceReply { value, ..Default::default() }));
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
