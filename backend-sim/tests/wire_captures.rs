//! The codec against packets that Linux Soft-RoCE sent.

use softverbs_sim::wire::{Envelope, Opcode, Packet, Syndrome, icrc};

const ETHERNET_LEN: usize = 14;

/// The IP datagrams of a little-endian pcap file of Ethernet frames.
fn datagrams(name: &str) -> Vec<Vec<u8>> {
    let path = format!("{}/tests/captures/{name}.pcap", env!("CARGO_MANIFEST_DIR"));
    let file = std::fs::read(path).unwrap();
    let (mut rest, mut datagrams) = (&file[24..], Vec::new());
    while let Some((record, after)) = rest.split_first_chunk::<16>() {
        let len = u32::from_le_bytes(record[8..12].try_into().unwrap()) as usize;
        datagrams.push(after[ETHERNET_LEN..len].to_vec());
        rest = &after[len..];
    }
    datagrams
}

#[test]
fn every_captured_packet_parses_verifies_and_is_emitted_again() {
    for (name, count) in [
        ("atomic-cmp-swap", 10),
        ("atomic-fetch-add", 10),
        ("cm-reject-no-listener", 2),
        ("rping", 29),
        ("rping-multipacket", 21),
        ("udaddy-sidr", 6),
    ] {
        let datagrams = datagrams(name);
        assert_eq!(datagrams.len(), count, "{name}");
        for datagram in datagrams {
            let (envelope, bytes) = Envelope::parse(&datagram).unwrap();
            let packet = Packet::parse(bytes).unwrap();
            assert!(icrc::verify(&envelope, bytes), "{name}: {packet:?}");
            let as_a_socket_shows_it = Envelope { ip_id: 0, ..envelope };
            assert_eq!(icrc::recover_ip_id(&as_a_socket_shows_it, bytes), Some(envelope.ip_id));

            let mut again = packet.headers.to_packet(packet.payload);
            icrc::seal(&envelope, &mut again);
            assert_eq!([&envelope.headers(again.len())[..], &again].concat(), datagram, "{name}");
        }
    }
}

#[test]
fn a_captured_read_and_write_have_the_fields_that_rping_used() {
    let datagrams = datagrams("rping-multipacket");
    let packet = |n: usize| Packet::parse(Envelope::parse(&datagrams[n]).unwrap().1).unwrap();

    let request = packet(0).headers;
    assert_eq!(request.bth.opcode, Opcode::UD_SEND_ONLY);
    assert_eq!((request.bth.dest_qp, request.deth.src_qp, request.deth.qkey), (1, 1, 0x8001_0000));
    assert_eq!(packet(4).headers.aeth.syndrome, Syndrome::ACK);

    // The client's first send advertises its buffer: address, rkey and length.
    let (advertised, read) = (packet(3).payload, packet(5).headers);
    assert_eq!(read.bth.opcode, Opcode::READ_REQUEST);
    assert_eq!(read.reth.addr.to_be_bytes(), advertised[..8]);
    assert_eq!(read.reth.rkey.to_be_bytes(), advertised[8..12]);
    assert_eq!(read.reth.len, 2500);

    let write = [13, 14, 15].map(packet);
    let opcodes = write.map(|packet| packet.headers.bth.opcode);
    assert_eq!(opcodes, [Opcode::WRITE_FIRST, Opcode::WRITE_MIDDLE, Opcode::WRITE_LAST]);
    assert_eq!(write.map(|packet| packet.payload.len()), [1024, 1024, 452]);
    assert_eq!(write[2].headers.bth.psn, write[0].headers.bth.psn + 2);
}
