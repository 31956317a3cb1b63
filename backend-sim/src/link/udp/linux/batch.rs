//! Many datagrams for one system call: `sendmmsg` with GSO, and `recvmmsg` with GRO.

use std::ffi::c_int;
use std::io;
use std::mem::{self, MaybeUninit};
use std::net::{SocketAddr, SocketAddrV6};

use super::check;
use crate::link::udp::socket::{GsoBatch, Received, Socket};
use crate::wire::Envelope;

/// The most GSO batches in one `sendmmsg`.
const SEND_BATCH: usize = 16;
/// The most GSO batches in one `recvmmsg`.
const RECEIVE_BATCH: usize = 8;
const MAX_GSO_BYTES: usize = 1 << 16;
/// The most control messages with one GSO batch.
const CONTROLS: usize = 4;

/// A control message whose value fits an `int`, which all of ours do.
#[repr(C)]
#[derive(Clone, Copy)]
struct Control {
    header: libc::cmsghdr,
    value: [u8; 4],
}

// SAFETY: `CMSG_SPACE` and `CMSG_LEN` only do arithmetic.
const _: () = unsafe {
    assert!(size_of::<Control>() == libc::CMSG_SPACE(4) as usize);
    assert!(mem::offset_of!(Control, value) == libc::CMSG_LEN(0) as usize);
};

/// What one message header points to, besides the data.
struct Parts {
    /// This is large enough for an IPv4 address too.
    address: libc::sockaddr_in6,
    data: libc::iovec,
    controls: [Control; CONTROLS],
}

impl Parts {
    fn zeroed() -> Self {
        // SAFETY: these are C structures of integers and pointers, for which zeros are valid.
        unsafe { mem::zeroed() }
    }

    /// Returns a header that points into `self`, and to the first `controls` control messages.
    fn header(&mut self, controls: usize) -> libc::mmsghdr {
        // SAFETY: this is a C structure of integers and pointers, for which zeros are valid.
        let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
        let message = &mut header.msg_hdr;
        message.msg_name = (&raw mut self.address).cast();
        message.msg_namelen = size_of::<libc::sockaddr_in6>() as _;
        message.msg_iov = &raw mut self.data;
        message.msg_iovlen = 1;
        message.msg_control = self.controls.as_mut_ptr().cast();
        message.msg_controllen = (controls * size_of::<Control>()) as _;
        header
    }

    /// Fills in the parts for `batch`, and returns the number of control messages.
    #[inline]
    fn describe(&mut self, batch: &GsoBatch, buffer: &[u8]) -> usize {
        let bytes = &buffer[batch.bytes.clone()];
        self.data =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        self.address.sin6_port = batch.to.port().to_be();
        let (level, class, hops) = match batch.to {
            SocketAddr::V4(to) => {
                self.address.sin6_family = libc::AF_INET as _;
                // `sin_addr` of a `sockaddr_in` lies where `sin6_flowinfo` does.
                self.address.sin6_flowinfo = to.ip().to_bits().to_be();
                (libc::IPPROTO_IP, libc::IP_TOS, libc::IP_TTL)
            }
            SocketAddr::V6(to) => {
                self.address.sin6_family = libc::AF_INET6 as _;
                self.address.sin6_addr.s6_addr = to.ip().octets();
                self.address.sin6_scope_id = to.scope_id();
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT)
            }
        };

        let mut count = 0;
        let mut add = |level, kind, value: &[u8]| {
            let control = &mut self.controls[count];
            control.header.cmsg_len = (mem::offset_of!(Control, value) + value.len()) as _;
            (control.header.cmsg_level, control.header.cmsg_type) = (level, kind);
            control.value[..value.len()].copy_from_slice(value);
            count += 1;
        };
        // The kernel refuses a hop limit of 0.
        if batch.hop_limit != Envelope::DEFAULT_HOP_LIMIT || batch.to.ip().is_multicast() {
            add(level, hops, &c_int::from(batch.hop_limit.max(1)).to_ne_bytes());
        }
        if batch.traffic_class != 0 {
            add(level, class, &c_int::from(batch.traffic_class).to_ne_bytes());
        }
        if batch.datagrams > 1 {
            add(libc::SOL_UDP, libc::UDP_SEGMENT, &(batch.segment as u16).to_ne_bytes());
        }
        count
    }

    fn source(&self) -> SocketAddr {
        let (address, port) = (&self.address, u16::from_be(self.address.sin6_port));
        if c_int::from(address.sin6_family) == libc::AF_INET {
            (address.sin6_flowinfo.to_ne_bytes(), port).into()
        } else {
            SocketAddrV6::new(address.sin6_addr.s6_addr.into(), port, 0, 0).into()
        }
    }
}

/// Sends at least one of `batches`, and returns how many. An error means that the first failed.
#[inline]
pub(in crate::link::udp) fn send(
    socket: &Socket,
    buffer: &[u8],
    batches: &[GsoBatch],
) -> io::Result<usize> {
    let mut parts = [const { MaybeUninit::<Parts>::uninit() }; SEND_BATCH];
    let mut headers = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; SEND_BATCH];
    for ((batch, parts), header) in batches.iter().zip(&mut parts).zip(&mut headers) {
        let parts = parts.write(Parts::zeroed());
        let controls = parts.describe(batch, buffer);
        header.write(parts.header(controls));
    }
    let count = batches.len().min(SEND_BATCH) as _;
    // SAFETY: the first `count` headers are written, and point into `parts` and `buffer`.
    check(unsafe { libc::sendmmsg(socket.fd(), headers.as_mut_ptr().cast(), count, 0) })
}

/// The buffers for the GSO batches of one receive call.
pub(in crate::link::udp) struct Inbox {
    /// Pages that no batch has reached are never touched, so they cost nothing.
    data: Vec<MaybeUninit<u8>>,
    parts: Vec<Parts>,
    /// These point into `data` and `parts`, which only the kernel changes.
    headers: [libc::mmsghdr; RECEIVE_BATCH],
    /// The number of headers that the last call filled in.
    used: usize,
}

// SAFETY: the pointers inside lead only to the inbox's own vectors.
unsafe impl Send for Inbox {}

impl Inbox {
    pub fn new() -> Self {
        let mut data = Box::new_uninit_slice(RECEIVE_BATCH * MAX_GSO_BYTES).into_vec();
        let mut parts = Vec::from_iter((0..RECEIVE_BATCH).map(|_| Parts::zeroed()));
        let mut buffers = parts.iter_mut().zip(data.chunks_exact_mut(MAX_GSO_BYTES));
        let headers = std::array::from_fn(|_| {
            let (parts, buffer) = buffers.next().expect("there is one for each header");
            parts.data =
                libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: MAX_GSO_BYTES };
            parts.header(CONTROLS)
        });
        Self { data, parts, headers, used: 0 }
    }

    /// Takes what is queued on `socket`, without blocking. Also returns whether more may be queued.
    #[inline]
    pub fn receive<'a>(
        &'a mut self,
        socket: &Socket,
    ) -> (impl ExactSizeIterator<Item = Received<'a>> + use<'a>, bool) {
        // After a quiet spell a datagram is likely to be alone, and looking for more delays it.
        let wanted = if socket.quiet { 1 } else { RECEIVE_BATCH };
        for header in self.headers.iter_mut().take(self.used) {
            header.msg_hdr.msg_namelen = size_of::<libc::sockaddr_in6>() as _;
            header.msg_hdr.msg_controllen = size_of::<[Control; CONTROLS]>() as _;
        }
        let (fd, headers) = (socket.fd(), self.headers.as_mut_ptr());
        // SAFETY: each header points into `parts` and `data`, with their true lengths.
        let count = unsafe { libc::recvmmsg(fd, headers, wanted as _, 0, std::ptr::null_mut()) };
        self.used = usize::try_from(count).unwrap_or(0);
        let this = &*self;
        ((0..this.used).map(move |index| this.batch(index)), this.used == wanted)
    }

    /// Returns one of the batches that the last `receive` took.
    #[inline]
    fn batch(&self, index: usize) -> Received<'_> {
        let (parts, header) = (&self.parts[index], &self.headers[index]);
        let len = (header.msg_len as usize).min(MAX_GSO_BYTES);
        // SAFETY: the kernel has written `msg_len` bytes to this buffer.
        let bytes = unsafe { self.data[index * MAX_GSO_BYTES..][..len].assume_init_ref() };
        let mut batch = Received {
            from: parts.source(),
            traffic_class: 0,
            hop_limit: Envelope::DEFAULT_HOP_LIMIT,
            bytes,
            segment: len,
            overflows: None,
        };
        #[allow(clippy::unnecessary_cast, reason = "the type differs between C libraries")]
        let controls = (header.msg_hdr.msg_controllen as usize).div_ceil(size_of::<Control>());
        for control in parts.controls.iter().take(controls) {
            let value = u32::from_ne_bytes(control.value);
            match (control.header.cmsg_level, control.header.cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => batch.segment = value as usize,
                (libc::SOL_SOCKET, libc::SO_RXQ_OVFL) => batch.overflows = Some(value),
                (libc::IPPROTO_IP, libc::IP_TOS) => batch.traffic_class = control.value[0],
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => batch.traffic_class = value as u8,
                (libc::IPPROTO_IP, libc::IP_TTL) | (libc::IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => {
                    batch.hop_limit = value as u8;
                }
                _ => {}
            }
        }
        batch
    }
}
