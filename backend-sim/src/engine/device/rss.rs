//! Receive-side scaling (RSS): a QP that passes each frame to another QP, by a hash of its headers.

use softverbs_api::raw::{PdHandle, QpDesc, QpHandle, QpInfo, RssDesc};
use softverbs_api::{QpCap, QpType, Result};

use super::Device;
use super::flow::{Frame, TCP, UDP};
use crate::engine::errors::require;
use crate::engine::table::Owner;

#[derive(Debug)]
pub(super) struct Rss {
    key: [u8; RssDesc::KEY_LEN],
    fields: u8,
    queues: Vec<u32>,
}

impl Device {
    pub fn create_rss_qp(
        &mut self,
        owner: Owner,
        pd: PdHandle,
        desc: &RssDesc<'_>,
    ) -> Result<QpInfo> {
        let (RssDesc { key, fields, .. }, len) = (*desc, desc.queues.len());
        require!(
            len.is_power_of_two() && len <= RssDesc::MAX_QUEUES,
            "the table has {len} entries, which is no power of two up to {}",
            RssDesc::MAX_QUEUES
        );
        let both = |a: u8, b: u8| fields & a != 0 && fields & b != 0;
        require!(!both(0x03, 0x0c), "the hash cannot take both IPv4 and IPv6 addresses");
        require!(!both(0x30, 0xc0), "the hash cannot take both TCP and UDP ports");
        let queues = desc.queues.iter().map(|queue| self.qps.find(owner, queue.0));
        let queues = queues.collect::<Result<Vec<u32>>>()?;
        let is_queue = |qp: &u32| {
            self.qps[*qp].qpc.id.qp_type == QpType::RawPacket && !self.rss.contains_key(qp)
        };
        require!(
            queues.iter().all(is_queue),
            "frames can be spread only over plain raw packet QPs"
        );
        // An RSS QP completes nothing, so any CQ will do.
        let cq = self.qps[queues[0]].qpc.id.recv_cq.expect("a raw packet QP has a receive CQ");
        let cq = softverbs_api::raw::CqHandle(self.resources.completions.cqs.handle(cq));
        let info =
            self.create_qp(owner, &QpDesc::new(QpType::RawPacket, QpCap::new(0, 0)).pd(pd).cq(cq))?;
        queues.iter().for_each(|&queue| self.qps[queue].users += 1);
        self.rss.insert(self.qps.find(owner, info.handle.0)?, Rss { key, fields, queues });
        Ok(info)
    }

    /// Releases the queues of a QP that is being destroyed, if it is an RSS QP.
    pub(super) fn remove_rss(&mut self, qp: u32) {
        let queues = self.rss.remove(&qp).into_iter().flat_map(|rss| rss.queues);
        queues.for_each(|queue| self.qps[queue].users -= 1);
    }

    /// Returns the RSS QPs of `owner`.
    pub(super) fn rss_qps(&self, owner: Owner) -> Vec<QpHandle> {
        let ids = self.rss.keys().map(|&qp| &self.qps[qp].qpc.id);
        ids.filter(|id| id.owner == owner).map(|id| id.handle).collect()
    }

    /// Returns the QP that receives a frame which is steered to `qp`.
    pub(super) fn rss_target(&self, qp: u32, frame: &Frame<'_>) -> u32 {
        let Some(Rss { key, fields, queues }) = self.rss.get(&qp) else { return qp };
        let ports =
            |protocol| frame.ports.filter(|ports| ports.0 == protocol).map(|ports| &ports.1[..]);
        // Each pair is a source and then a destination, in the order of the bits of `fields`.
        let pairs =
            [frame.ipv4.map(|ip| &ip[12..]), frame.ipv6.map(|ip| &ip[8..]), ports(TCP), ports(UDP)];
        let halves = pairs
            .into_iter()
            .map(Option::unwrap_or_default)
            .flat_map(|pair| <[&[u8]; 2]>::from(pair.split_at(pair.len() / 2)));
        let chosen = halves.enumerate().filter(|(bit, _)| fields >> bit & 1 != 0);
        queues[toeplitz(key, chosen.flat_map(|(_, bytes)| bytes)) as usize % queues.len()]
    }
}

/// Hashes up to 36 bytes. Each set bit adds in the 32 bits of the key that start at its offset.
fn toeplitz<'a>(key: &[u8; RssDesc::KEY_LEN], input: impl Iterator<Item = &'a u8>) -> u32 {
    input.zip(key.windows(5)).fold(0, |hash, (byte, window)| {
        let window = window.iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
        (0..8)
            .filter(|bit| byte << bit & 0x80 != 0)
            .fold(hash, |hash, bit| hash ^ (window >> (8 - bit)) as u32)
    })
}

#[cfg(test)]
mod tests {
    /// The values are the first row of the verification suite in Microsoft's RSS specification.
    #[test]
    fn the_hash_is_the_published_one() {
        let key = *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\
                     \xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";
        let input = [66, 9, 149, 187, 161, 142, 100, 80, 0x0a, 0xea, 0x06, 0xe6];
        assert_eq!(super::toeplitz(&key, input[..8].iter()), 0x323e_8fc2);
        assert_eq!(super::toeplitz(&key, input.iter()), 0x51cc_c178);
    }
}
