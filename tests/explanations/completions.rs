//! A test for each status that the emulator can fail a request with.

use softverbs::WcStatus as Status;
use softverbs::sim::{Direction, Fault, HostConfig, Limits, Simulation};
use softverbs::{Access, AsyncEventKind, Mtu, MwType, QpAttr, QpState, QpType, RemoteAddr};
use softverbs::{Result, SendRequest};

use crate::{End, ends, joined, pair, pair_apart, says};

const WRITABLE: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);

#[test]
fn rem_access_err_past_the_end() -> Result<()> {
    let (_sim, a, b) = pair()?;
    let region = b.pd.alloc_shared(64 << 10, WRITABLE)?;
    let write = SendRequest::write(a.pd.alloc_buf(4096)?, region.remote().offset(61441));
    let expected = format!(
        "REM_ACCESS_ERR: write of 4096 B at offset 61441 passes the end of the 64 KiB region with \
         rkey {:#x}",
        region.remote().rkey
    );
    assert_eq!(a.fails(write, Status::REM_ACCESS_ERR).to_string(), expected);
    Ok(())
}

#[test]
fn rem_access_err_for_each_other_cause() -> Result<()> {
    for case in 0..4 {
        let (_sim, a, b) = pair()?;
        let readable = b.pd.alloc_shared(64, Access::REMOTE_READ)?;
        let foreign = b.context.alloc_pd()?.alloc_shared(64, WRITABLE)?;
        let good = b.pd.alloc_shared(64, WRITABLE)?;
        let before = RemoteAddr::new(good.remote().addr - 1, good.remote().rkey);
        let (to, cause): (_, &[_]) = match case {
            0 => (readable.remote(), &["needs REMOTE_WRITE on the 64 B region", "has REMOTE_READ"]),
            1 => (foreign.remote(), &["of another PD"]),
            2 => (before, &["starts before the 64 B region"]),
            _ => (b.pd.alloc_shared(64, WRITABLE)?.remote(), &["names no registered region"]),
        };
        says(a.fails(SendRequest::write(a.pd.alloc_buf(8)?, to), Status::REM_ACCESS_ERR), cause);
    }
    Ok(())
}

#[test]
fn rem_access_err_apart_gives_each_side_what_it_knows() -> Result<()> {
    let (_network, a, b) = pair_apart()?;
    let region = b.pd.alloc_shared(4096, WRITABLE)?;
    let to = region.remote().offset(4090);
    let error = a.fails(SendRequest::write(a.pd.alloc_buf(8)?, to), Status::REM_ACCESS_ERR);
    let request = format!("write of 8 B at {:#x} with rkey {:#x}", to.addr, to.rkey);
    says(error, &[&request, &format!("refused by QP {:#x}", b.qp.qp_num()), "QP_ACCESS_ERR"]);
    let from = format!("an incoming write of 8 B from {}", a.context.host().ip()?);
    let why = b.event(AsyncEventKind::QP_ACCESS_ERR);
    says(why, &[&from, "at offset 4090 passes the end of the 4 KiB region"]);
    Ok(())
}

#[test]
fn loc_access_err() -> Result<()> {
    let (_sim, a, b) = pair()?;
    let region = b.pd.alloc_shared(64, Access::LOCAL_WRITE)?;
    b.qp.post_recv(0, ())?;
    a.fails(SendRequest::write(a.pd.alloc_buf(8)?, region.remote()).imm(1), Status::REM_ACCESS_ERR);
    let error = b.failure(Status::LOC_ACCESS_ERR);
    says(error, &["incoming write of 8 B from 10.0.0.1", "needs REMOTE_WRITE"]);
    Ok(())
}

#[test]
fn loc_len_err_and_rem_inv_req_err_for_a_short_receive() -> Result<()> {
    let cause = "longer than the receive buffer of 10 B";
    let overflow = |a: &End, b: &End| -> Result<_> {
        b.qp.post_recv(0, b.pd.alloc_buf(10)?)?;
        let sender = a.fails(SendRequest::send(a.pd.alloc_buf(11)?), Status::REM_INV_REQ_ERR);
        says(b.failure(Status::LOC_LEN_ERR), &["an incoming send from", cause]);
        Ok(sender)
    };
    let (_network, a, b) = pair_apart()?;
    says(overflow(&a, &b)?, &["send of 11 B was refused by QP", "too long for the receive"]);
    let (_sim, a, b) = pair()?;
    says(overflow(&a, &b)?, &["send of 11 B", cause]);
    Ok(())
}

#[test]
fn loc_len_err_for_a_long_message_or_a_short_result() -> Result<()> {
    let sim = Simulation::new(0);
    let small = sim.host_with(HostConfig::new().limits(Limits::default().max_msg_sz(4096)))?;
    let (a, _b) = joined((End::new(&small, QpType::Rc)?, End::new(&sim.host()?, QpType::Rc)?))?;
    let error = a.fails(SendRequest::send(a.pd.alloc_buf(4097)?), Status::LOC_LEN_ERR);
    says(error, &["send of 4097 B is over the port's max_msg_sz of 4096 B"]);

    let (a, _b) = joined(ends(&sim, QpType::Rc)?)?;
    let add = SendRequest::fetch_add(a.pd.alloc_buf(4)?, RemoteAddr::default(), 1);
    says(a.fails(add, Status::LOC_LEN_ERR), &["fetch-and-add has a buffer of 4 B", "exactly 8"]);
    Ok(())
}

#[test]
fn loc_len_err_for_datagrams() -> Result<()> {
    let sim = Simulation::new(0);
    let (a, b) = ends(&sim, QpType::Ud)?;
    [&a, &b].iter().try_for_each(|end| end.qp.bring_up(&QpAttr::default().qkey(1)))?;
    let ah = a.pd.create_ah(&a.qp.endpoint()?.ah_attr(&b.qp.endpoint()?))?;
    let send =
        |len| a.pd.alloc_buf(len).map(|buf| SendRequest::send(buf).to(&ah, b.qp.qp_num(), 1));
    b.qp.post_recv(0, b.pd.alloc_buf(100)?)?;
    a.qp.post_send(send(100)?.signaled(false))?;
    says(b.failure(Status::LOC_LEN_ERR), &["datagram of 100 B", "40 B of its GRH", "of 100 B"]);
    says(a.fails(send(4097)?, Status::LOC_LEN_ERR), &["send of 4097 B", "MTU of 4096 B"]);
    says(a.fails(send(1)?, Status::WR_FLUSH_ERR), &["is in SQE", "LOC_LEN_ERR: send of 4097 B"]);
    Ok(())
}

#[test]
fn rem_inv_req_err_for_alignment_rights_and_mtu() -> Result<()> {
    for case in 0..3 {
        let sim = Simulation::new(0);
        let (a, b) = ends(&sim, QpType::Rc)?;
        a.connect(&b, |attr| attr)?;
        b.connect(&a, |attr| {
            attr.access(Access::REMOTE_ATOMIC | Access::REMOTE_WRITE).path_mtu(Mtu::B1024)
        })?;
        let region = b.pd.alloc_shared(4096, Access::READ_WRITE_ATOMIC)?;
        let (at, word) = (region.remote(), a.pd.alloc_buf(8)?);
        let (request, cause) = match case {
            0 => (SendRequest::fetch_add(word, at.offset(4), 1), "not aligned to 8 B"),
            1 => {
                (SendRequest::read(word, at), "needs REMOTE_READ among the responding QP's access")
            }
            _ => (SendRequest::write(a.pd.alloc_buf(2048)?, at), "responder's path MTU of 1024"),
        };
        says(a.fails(request, Status::REM_INV_REQ_ERR), &[cause]);
        says(b.event(AsyncEventKind::QP_REQ_ERR), &["an incoming", "from 10.0.0.1", cause]);
    }
    Ok(())
}

#[test]
fn loc_prot_err_for_a_source_or_a_destination() -> Result<()> {
    let (_sim, a, _b) = pair()?;
    let foreign = a.context.alloc_pd()?.alloc_buf(64)?;
    let error = a.fails(SendRequest::send(foreign), Status::LOC_PROT_ERR);
    says(error, &["send of 64 B has a local buffer", "lkey", "of another PD"]);

    let (_sim, a, b) = pair()?;
    let [from, into] = [&b, &a].map(|end| end.pd.alloc_shared(8, Access::REMOTE_READ).unwrap());
    let error = a.fails(SendRequest::read(into, from.remote()), Status::LOC_PROT_ERR);
    says(error, &["read of 8 B has a local buffer that needs LOCAL_WRITE"]);
    Ok(())
}

#[test]
fn rem_op_err_and_loc_prot_err_for_a_bad_receive() -> Result<()> {
    let cause = "met a receive buffer that needs LOCAL_WRITE";
    let spoil = |a: &End, b: &End| -> Result<_> {
        b.qp.post_recv(0, b.pd.alloc_shared(8, Access::empty())?)?;
        let sender = a.fails(SendRequest::send(a.pd.alloc_buf(8)?), Status::REM_OP_ERR);
        says(b.failure(Status::LOC_PROT_ERR), &["an incoming send", cause]);
        Ok(sender)
    };
    let (_network, a, b) = pair_apart()?;
    says(spoil(&a, &b)?, &["send of 8 B was refused", "the peer's receive buffer is bad"]);
    let (_sim, a, b) = pair()?;
    says(spoil(&a, &b)?, &["send of 8 B", cause]);
    Ok(())
}

#[test]
fn loc_qp_op_err() -> Result<()> {
    let sim = Simulation::new(0);
    let (a, b) = ends(&sim, QpType::Rc)?;
    a.connect(&b, |attr| attr.max_rd_atomic(0))?;
    let read = SendRequest::read(a.pd.alloc_buf(8)?, RemoteAddr::default());
    says(a.fails(read, Status::LOC_QP_OP_ERR), &["read of 8 B", "max_rd_atomic is at least 1"]);
    Ok(())
}

#[test]
fn mw_bind_err() -> Result<()> {
    let (_sim, a, _b) = pair()?;
    let region = a.pd.alloc_shared(64, Access::LOCAL_WRITE)?;
    a.pd.alloc_window(MwType::Type2)?.bind(&a.qp, 0, &region, Access::REMOTE_READ)?;
    says(a.failure(Status::MW_BIND_ERR), &["window bind needs MW_BIND", "has LOCAL_WRITE"]);
    Ok(())
}

#[test]
fn bad_resp_err() -> Result<()> {
    let sim = Simulation::new(0);
    let (a, b) = ends(&sim, QpType::Rc)?;
    a.connect(&b, |attr| attr)?;
    b.connect(&a, |attr| attr.path_mtu(Mtu::B1024))?;
    let region = b.pd.alloc_shared(4096, Access::REMOTE_READ)?;
    let error =
        a.fails(SendRequest::read(a.pd.alloc_buf(4096)?, region.remote()), Status::BAD_RESP_ERR);
    says(error, &["read of 4096 B got a response of 1024 B", "path MTU"]);
    Ok(())
}

#[test]
fn retry_exc_err_for_each_cause() -> Result<()> {
    let causes = [
        "dropped, as an injected fault",
        "as no QP has",
        "not in a state that receives",
        "its rq_psn must be",
    ];
    for (case, cause) in causes.into_iter().enumerate() {
        let sim = Simulation::new(0);
        let (a, b) = ends(&sim, QpType::Rc)?;
        let (peer, psn) = (b.qp.qp_num() + u32::from(case == 1), a.qp.endpoint()?.psn);
        a.connect(&b, |attr| attr.dest_qp_num(peer))?;
        match case {
            0 => sim.inject(Fault::Partition(Direction::All))?,
            3 => b.connect(&a, |attr| attr.rq_psn(psn.wrapping_sub(5) & 0xff_ffff))?,
            _ => {}
        }
        let error = a.fails(SendRequest::send(()), Status::RETRY_EXC_ERR);
        says(
            error,
            &[&format!("not acknowledged by QP {peer:#x} at 10.0.0.2"), "retry_cnt 7", cause],
        );
    }
    Ok(())
}

#[test]
fn retry_exc_err_apart_can_only_list_the_causes() -> Result<()> {
    let (_network, a, b) = pair_apart()?;
    b.qp.reset()?;
    let error = a.fails(SendRequest::send(()), Status::RETRY_EXC_ERR);
    says(error, &["not acknowledged", "gone, cut off or not connected"]);
    Ok(())
}

#[test]
fn rnr_retry_exc_err() -> Result<()> {
    let sim = Simulation::new(0);
    let (a, b) = ends(&sim, QpType::Rc)?;
    a.connect(&b, |attr| attr.rnr_retry(2))?;
    b.connect(&a, |attr| attr)?;
    let error = a.fails(SendRequest::send(()), Status::RNR_RETRY_EXC_ERR);
    says(error, &["found no receive posted", "at 10.0.0.2", "rnr_retry 2 and 640µs"]);
    Ok(())
}

#[test]
fn wr_flush_err_names_what_broke_the_qp() -> Result<()> {
    let (sim, a, b) = pair()?;
    let flushed = |end: &End| end.fails(SendRequest::send(()), Status::WR_FLUSH_ERR);
    a.fails(SendRequest::write(a.pd.alloc_buf(8)?, RemoteAddr::new(0, 7)), Status::REM_ACCESS_ERR);
    says(flushed(&a), &["an earlier request failed with REM_ACCESS_ERR", "rkey 0x7"]);
    says(flushed(&b), &["is in the error state: an incoming write", "rkey 0x7"]);

    let (a, b) = joined(ends(&sim, QpType::Rc)?)?;
    a.qp.modify(&QpAttr::to(QpState::Error))?;
    says(flushed(&a), &["the program moved it there"]);
    b.qp.post_recv(0, ())?;
    sim.inject(Fault::DeviceFatal(b.context.host().ip()?))?;
    says(b.failure(Status::WR_FLUSH_ERR), &["the device failed"]);
    Ok(())
}
