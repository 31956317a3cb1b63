//! The codec against packets that Linux Soft-RoCE sent.

use softverbs_sim::wire::mad::{IpHeader, Mad, MadError, Message, SidrRep, service_id};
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

/// The CM datagrams of a capture, each of which must be emitted again as it came.
fn mads(name: &str) -> Vec<Message> {
    let mut messages = Vec::new();
    for datagram in datagrams(name) {
        let packet = Packet::parse(Envelope::parse(&datagram).unwrap().1).unwrap();
        match Mad::from_packet(&packet) {
            Ok(mad) => {
                assert_eq!(mad.to_bytes(), packet.payload, "{name}");
                messages.push(mad.message);
            }
            Err(error) => assert_eq!(error, MadError::NotForGsi, "{name}"),
        }
    }
    messages
}

#[test]
fn every_captured_mad_is_emitted_again() {
    let names = |capture| mads(capture).iter().map(Message::name).collect::<Vec<_>>();
    for capture in ["rping", "rping-multipacket"] {
        assert_eq!(names(capture), ["REQ", "REP", "RTU", "DREQ", "DREP"]);
    }
    assert_eq!(names("cm-reject-no-listener"), ["REQ", "REJ"]);
    assert_eq!(names("udaddy-sidr"), ["SIDR_REQ", "SIDR_REP"]);
}

#[test]
fn captured_mads_have_the_fields_that_their_programs_used() {
    let [Message::Req(req), Message::Rep(rep), _, Message::Dreq(dreq), _] = &mads("rping")[..]
    else {
        panic!("not a connection");
    };
    assert_eq!((req.service_id, req.qp_num, req.mtu), (service_id(0x106, 7174), 0x11, 3));
    assert_eq!((req.remote_response_timeout, req.max_cm_retries, req.ack_timeout), (20, 15, 19));
    assert_eq!((rep.remote_id, rep.target_ack_delay), (req.local_id, 15));
    assert_eq!((dreq.remote_id, dreq.remote_qp_num), (rep.local_id, rep.qp_num));
    let (header, rest) = IpHeader::parse(&req.private_data).unwrap();
    assert_eq!(format!("{} {}", header.src, header.dst), "192.0.2.2:53401 192.0.2.1");
    assert_eq!(header.followed_by(rest), Some(req.private_data));

    // The starting PSN is the one that a side expects, not the one that it sends first.
    let first_send = &datagrams("rping")[3];
    let first_send = Packet::parse(Envelope::parse(first_send).unwrap().1).unwrap();
    assert_eq!(first_send.headers.bth.psn.get(), rep.starting_psn);

    let Message::SidrRep(found) = &mads("udaddy-sidr")[1] else { panic!("not a look-up") };
    assert_eq!((found.status, found.qp_num, found.qkey), (SidrRep::SUCCESS, 0x13, 0x0123_4567));
}
