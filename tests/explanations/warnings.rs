//! What goes to `tracing`: misuse that hardware hides, and failures that nothing else reports.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use softverbs::sim::{Network, Simulation};
use softverbs::{Access, PortSpace, QpType, RemoteAddr, Result, SendRequest, WcStatus};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::{PATIENCE, ends, joined, pair, says};

struct Log(Level, Arc<Mutex<String>>);

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= self.0
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(self.1.lock().unwrap(), "{field}={value:?} ").unwrap();
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Returns what this thread logs at `level` or above while it runs `body`.
fn logged(level: Level, body: impl FnOnce() -> Result<()>) -> Result<String> {
    // With a single subscriber, tracing asks whichever thread first reaches an event whether anyone
    // wants it, and the threads of the other tests would say no.
    let _second = tracing::Dispatch::new(Log(Level::TRACE, Arc::default()));
    let text = Arc::new(Mutex::default());
    tracing::subscriber::with_default(Log(level, text.clone()), body)?;
    Ok(text.lock().unwrap().clone())
}

#[test]
fn a_source_that_changes_in_flight_is_warned_of_if_asked() -> Result<()> {
    let run = |asked: bool, offset: usize| {
        logged(Level::WARN, || {
            let (_sim, a, b) = pair()?;
            a.context.host().warn_of_changed_sources(asked);
            let region = a.pd.alloc_shared(2000, Access::empty())?;
            b.qp.post_recv(0, b.pd.alloc_buf(2000)?)?;
            a.qp.post_send(SendRequest::send(region.slice(3..1003)?).tag(42))?;
            region.write(offset, [1])?;
            let done = a.cq.wait(PATIENCE)?;
            region.write(3, [2])?;
            done.result().map(drop)
        })
    };
    says(run(true, 1002)?, &["1000 B", "changed before its completion was polled", "tag=42"]);
    assert_eq!([run(true, 1003)?, run(true, 2)?, run(false, 1002)?], [""; 3]);
    Ok(())
}

#[test]
fn a_read_may_change_its_buffer() -> Result<()> {
    let text = logged(Level::WARN, || {
        let (_sim, a, b) = pair()?;
        a.context.host().warn_of_changed_sources(true);
        let [into, from] =
            [&a, &b].map(|it| it.pd.alloc_shared(8, Access::READ_WRITE_ATOMIC).unwrap());
        from.write(0, "changed")?;
        a.qp.post_send(SendRequest::read(into, from.remote()))?;
        a.cq.wait(PATIENCE)?.result().map(drop)
    })?;
    assert_eq!(text, "");
    Ok(())
}

#[test]
fn leaks_are_listed_and_warned_of_if_asked() -> Result<()> {
    let run = |asked: bool| {
        let mut kept = None;
        logged(Level::WARN, || {
            let network = Network::memory();
            network.warn_of_leaks(asked);
            let (a, _) = joined(ends(&network, QpType::Rc)?)?;
            kept = Some((
                a.pd.alloc_buf(1)?,
                a.pd.alloc_buf(1)?,
                a.context.host().create_id(PortSpace::Tcp)?,
            ));
            Ok(())
        })
    };
    let device = "leaked: sim0 at 10.0.0.1 still has 1 context, 1 PD, 2 memory regions";
    says(run(true)?, &[device, "leaked: the CM at 10.0.0.1 still has"]);
    assert_eq!(run(false)?, "");

    let (sim, a, b) = pair()?;
    assert_eq!(sim.leaks().len(), 2);
    let _hosts = [a, b].map(|end| end.context.host().clone());
    assert_eq!(sim.leaks(), [""; 0]);
    Ok(())
}

#[test]
fn failures_are_logged_even_where_no_completion_tells() -> Result<()> {
    let text = logged(Level::INFO, || {
        let sim = Simulation::new(0);
        let nowhere = RemoteAddr::new(0, 7);
        let (a, _b) = joined(ends(&sim, QpType::Uc)?)?;
        a.qp.post_send(SendRequest::write(a.pd.alloc_buf(8)?, nowhere))?;
        a.cq.wait(PATIENCE)?.result()?;
        let (c, _d) = joined(ends(&sim, QpType::Rc)?)?;
        c.fails(SendRequest::write(c.pd.alloc_buf(8)?, nowhere), WcStatus::REM_ACCESS_ERR);
        Ok(())
    })?;
    let unreliable = "dropped an unreliable request that has rkey 0x7";
    says(text, &[unreliable, "incoming request failed", "request failed", "REM_ACCESS_ERR"]);
    Ok(())
}
