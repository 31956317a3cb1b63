//! Multicast, and malformed or misdirected datagrams.

use std::net::IpAddr;
use std::time::Duration;

use softverbs::sim::{DropReason, Network, SimHost};
use softverbs::*;

use crate::support::*;

#[test]
fn multicast_stays_inside_its_network() -> Result<()> {
    type Make = fn() -> Result<Network>;
    let kinds: [(Make, &str); 4] = [
        (Network::udp, "239.1.2.3"),
        (shared, "239.1.2.3"),
        (|| Network::builder().ipv6(true).udp(), "ff0e::1:2"),
        (|| Ok(Network::memory()), "239.1.2.3"),
    ];
    for (make, group) in kinds {
        let group: IpAddr = group.parse().unwrap();
        let networks = [make()?, make()?];
        let mut members = Vec::new();
        for network in networks.iter().flat_map(|network| [network, network]) {
            let member = Queue::ud(&network.host()?)?;
            member.qp.attach_mcast(group.into(), 0)?;
            members.push(member);
        }
        let cast = |network: &Network, message| {
            Queue::ud(&network.host()?)?.send(message, Some((group, MULTICAST_QPN)))
        };
        cast(&networks[0], b"first")?;
        cast(&networks[1], b"second")?;
        members[1].next_datagram(PATIENCE)?;
        members[1].qp.detach_mcast(group.into(), 0)?;
        cast(&networks[0], b"third")?;

        // A stray message would have come before the one that is expected.
        for (member, expected) in [(0, "first"), (0, "third"), (2, "second"), (3, "second")] {
            assert_eq!(members[member].next_datagram(PATIENCE)?, expected.as_bytes(), "{group}");
        }
        let nothing = members[1].next_datagram(Duration::from_millis(10));
        assert_eq!(nothing.unwrap_err().kind(), ErrorKind::TimedOut);
    }
    Ok(())
}

#[test]
fn bad_datagrams_are_counted_by_reason_and_do_no_harm() -> Result<()> {
    for network in [Network::udp()?, Network::builder().ipv6(true).udp()?] {
        let host = network.host()?;
        let queue = Queue::ud(&host)?;
        let outsider = Outsider::new(base_port(&network, &host)?);
        let good = ud_headers(queue.qp.qp_num());
        let (mut foreign_pkey, mut foreign_qkey) = (good, good);
        foreign_pkey.bth.pkey = 0x8123;
        foreign_qkey.deth.qkey = !QKEY;
        let mut corrupt = outsider.sealed(&good, b"corrupt");
        corrupt[22] ^= 4;

        for datagram in [
            &b""[..],
            b"GET / HTTP/1.1\r\n\r\n",
            &[0xff; 60_000],
            &outsider.sealed(&good, b"cut")[..15],
            &outsider.sealed(&good, &[0; 5000]),
            &corrupt,
            &outsider.sealed(&foreign_pkey, b"pkey"),
            &outsider.sealed(&foreign_qkey, b"qkey"),
            &outsider.sealed(&ud_headers(queue.qp.qp_num() ^ 1 << 10), b"no QP"),
            &outsider.sealed(&ud_headers(0xab_cdef), b"no process"),
            &outsider.sealed(&good, b"good"),
        ] {
            outsider.send(datagram);
        }
        assert_eq!(queue.next_datagram(PATIENCE)?, b"good");
        use DropReason::*;
        let expected = [(Malformed, 5), (BadIcrc, 1), (BadPkey, 1), (NoSuchQp, 2), (BadQkey, 1)];
        assert_eq!(host.counters("sim0")?.drops().collect::<Vec<_>>(), expected);
    }
    Ok(())
}

#[test]
fn a_packet_for_another_network_is_dropped_at_its_source() -> Result<()> {
    let elsewhere = Network::udp()?.host()?;
    let target = Queue::ud(&elsewhere)?;
    for network in [Network::udp()?, Network::memory()] {
        let host = network.host()?;
        Queue::ud(&host)?.send(b"stray", Some((elsewhere.ip()?, target.qp.qp_num())))?;
        assert_eq!(host.counters("sim0")?.dropped(DropReason::NoRoute), 1);
        assert_eq!(
            host.connect((elsewhere.ip()?, 7471)).unwrap_err().kind(),
            ErrorKind::Unreachable
        );
    }
    assert_eq!(elsewhere.counters("sim0")?.rx_packets, 0);
    Ok(())
}

/// The emulator's responders never send this NAK, so another stack has to.
#[test]
fn rem_inv_rd_req_err_names_its_cause() -> Result<()> {
    use softverbs::sim::wire::{Headers, Nak, Opcode, Psn, Syndrome};

    let network = shared()?;
    let host = network.host()?;
    let (queue, outsider) =
        (Queue::new(&host, QpType::Rc)?, Outsider::new(base_port(&network, &host)?));
    let own = queue.qp.endpoint()?;
    queue.qp.bring_up(&own.qp_attr(&own).dest_qp_num(2).timeout(0))?;
    queue.qp.post_send(SendRequest::send(queue.pd.buf_from("to whom?")?))?;

    let mut nak = Headers::new(Opcode::ACK, own.qp_num, Psn::new(own.psn));
    nak.aeth.syndrome = Syndrome::Nak(Nak::InvalidRdRequest);
    outsider.send(&outsider.sealed(&nak, &[]));
    let error = queue.cq.wait(PATIENCE)?.result().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Completion(WcStatus::REM_INV_RD_REQ_ERR));
    assert!(error.explanation().contains("its SRQ or XRC domain is wrong"), "{error}");
    Ok(())
}
