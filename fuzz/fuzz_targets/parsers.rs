//! Feeds bytes to the IP, packet and MAD parsers. No input may panic, and whatever parses must
//! parse to the same value after it is emitted again.

#![no_main]

use softverbs_sim::wire::mad::{IpHeader, Mad, Message};
use softverbs_sim::wire::{Envelope, Packet, icrc};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    datagram(bytes);
    packet(bytes);
    mad(bytes);
});

fn datagram(bytes: &[u8]) {
    let Some((envelope, inner)) = Envelope::parse(bytes) else { return };
    let again = [&envelope.headers(inner.len())[..], inner].concat();
    assert_eq!(Envelope::parse(&again), Some((envelope, inner)));
    if let Some(ip_id) = icrc::recover_ip_id(&envelope, inner) {
        assert!(icrc::verify(&Envelope { ip_id, ..envelope }, inner));
    }
    if packet(inner) {
        let mut sealed = inner.to_vec();
        icrc::seal(&envelope, &mut sealed);
        let unknown_id = Envelope { ip_id: 0, ..envelope };
        assert_eq!(icrc::recover_ip_id(&unknown_id, &sealed), Some(envelope.ip_id));
    }
}

/// Checks the packet parser, and returns whether `bytes` are a packet.
fn packet(bytes: &[u8]) -> bool {
    let parsed = Packet::parse(bytes).map_err(|error| assert!(!error.to_string().is_empty()));
    let Ok(packet) = parsed else { return false };
    let again = packet.headers.to_packet(packet.payload);
    assert_eq!(again.len(), bytes.len());
    assert_eq!(Packet::parse(&again).as_ref(), Ok(&packet));
    if let Ok(carried) = Mad::from_packet(&packet) {
        assert_eq!(Mad::parse(packet.payload), Ok(carried));
    }
    true
}

fn mad(bytes: &[u8]) {
    let Ok(mad) = Mad::parse(bytes) else { return };
    assert_eq!(Mad::parse(&mad.to_bytes()).as_ref(), Ok(&mad));
    match &mad.message {
        Message::Req(req) => addresses(&req.private_data),
        Message::SidrReq(req) => addresses(&req.private_data),
        _ => {}
    }
}

fn addresses<const N: usize>(private_data: &[u8; N]) {
    if let Some((header, rest)) = IpHeader::parse(private_data) {
        let again: [u8; N] = header.followed_by(rest).expect("what was there fits");
        assert_eq!(IpHeader::parse(&again), Some((header, rest)));
    }
}
