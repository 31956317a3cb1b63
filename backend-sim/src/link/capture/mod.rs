//! Captures packets in a pcap file of raw IP datagrams.

mod readback;

use std::fs::File;
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use softverbs_api::Result;

use self::readback::Readback;
use crate::os::failed;
use crate::sync::lock;
use crate::time::Time;
use crate::wire::icrc::Flow;
use crate::wire::{Envelope, ICRC_LEN, ROCE_PORT};

/// The pcap header: times in nanoseconds, version 2.4, no zone, the longest record, and raw IP.
const FILE_HEADER: [u32; 6] = [0xa1b2_3c4d, 4 << 16 | 2, 0, 0, 65_535, 101];

#[derive(Default)]
pub(crate) struct Capture {
    on: AtomicBool,
    /// The open file, or the error after which nothing more is written.
    output: Mutex<Option<io::Result<Output>>>,
}

struct Output {
    file: File,
    /// The date of time zero, counted from the Unix epoch.
    epoch: Duration,
    readback: Option<Readback>,
}

impl Capture {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    pub fn start(&self, mut file: File, epoch: Duration) -> Result<()> {
        let prepared = file.metadata().and_then(|metadata| match metadata.len() {
            0 => file.write_all(FILE_HEADER.map(u32::to_le_bytes).as_flattened()),
            _ => Ok(()),
        });
        prepared.map_err(|error| failed(&error, "cannot write the capture file"))?;
        *lock(&self.output) = Some(Ok(Output { readback: Readback::new(&file), file, epoch }));
        self.on.store(true, Relaxed);
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        self.on.store(false, Relaxed);
        let outcome = lock(&self.output).take().transpose();
        outcome.map(drop).map_err(|error| failed(&error, "the capture file lacks the last packets"))
    }

    /// Records a packet that is about to be sent.
    pub fn record(&self, now: Time, envelope: &Envelope, packet: &[u8]) {
        self.write(now, envelope, packet, false);
    }

    fn write(&self, now: Time, envelope: &Envelope, packet: &[u8], received: bool) {
        // Decoders recognise RoCEv2 by its port, so that is recorded whichever port the link uses.
        let envelope = Envelope { dst_port: ROCE_PORT, ..*envelope };
        let headers = envelope.headers(packet.len());
        let mut output = lock(&self.output);
        let Some(Ok(Output { file, epoch, readback })) = &mut *output else { return };
        let (date, len) = (*epoch + (now - Time::ZERO), (headers.len() + packet.len()) as u32);
        let prefix = [date.as_secs() as u32, date.subsec_nanos(), len, len].map(u32::to_le_bytes);
        let mut record = [prefix.as_flattened(), &headers, packet].concat();
        let start = record.len() - packet.len();
        crate::link::seal(Flow::of(&envelope), envelope.ip_id, &mut record[start..]);
        let mut readback = readback.as_mut().filter(|_| received);
        if readback.as_mut().is_some_and(|readback| readback.take_match(&record)) {
            return;
        }
        // With one write per record, a crash loses nothing and processes can share the file.
        if let Err(error) = file.write_all(&record) {
            tracing::error!(%error, "the capture has stopped");
            *output = Some(Err(error));
        } else if let Some(readback) = readback {
            // Our own record must not count as the sender's when a repeat of the packet arrives.
            readback.take_match(&record);
        }
    }

    /// Records a packet that has arrived with a good ICRC, unless its sender has put it in the file.
    pub fn record_received(&self, now: Time, envelope: &Envelope, packet: &[u8]) {
        if self.is_on() && packet.len() >= ICRC_LEN {
            let unsealed = [&packet[..packet.len() - ICRC_LEN], &[0; ICRC_LEN]].concat();
            self.write(now, envelope, &unsealed, true);
        }
    }
}
