//! The rate of 64 KiB writes from adopted memory, awaited by tasks or polled by a thread.

use std::time::{Duration, Instant};

use softverbs::{Access, Qp, RemoteAddr, SendRequest, SharedRegion};
use tokio::task::JoinSet;

use super::pair::End;
use super::two_processes::{LARGE, with_peer};
use super::{Result, gbit, rate};

const IN_FLIGHT: usize = 32;

/// Adopts a mapping, and returns one range of it for each write in flight.
fn ranges(end: &End) -> Result<Vec<SharedRegion>> {
    let mut map = memmap2::MmapMut::map_anon(IN_FLIGHT * LARGE)?;
    map.fill(1);
    // SAFETY: the mapping is writable, stays in place when it moves, and has no other user.
    let arena = unsafe { end.pd.adopt(map.as_mut_ptr(), map.len(), Access::empty(), map) }?;
    (0..IN_FLIGHT).map(|nth| Ok(arena.slice(nth * LARGE..(nth + 1) * LARGE)?)).collect()
}

/// Returns the Gbit/s of one thread that posts a range again when it polls its completion.
pub fn polled(span: Duration) -> Result<f64> {
    with_peer(0.0, |end, to| {
        for range in ranges(end)? {
            end.qp.post_send(SendRequest::write(range, to))?;
        }
        let step = || Ok(end.qp.post_send(SendRequest::write(end.next()?.into_buffers(), to))?);
        // Warm up for one round, so that no completion from before the start is counted.
        (0..IN_FLIGHT).try_for_each(|_| step())?;
        Ok(gbit(rate(span, IN_FLIGHT as u32, step)? * LARGE as f64))
    })
}

/// Returns the Gbit/s of 32 tasks on one thread, each of which awaits one write after another.
pub fn awaited(span: Duration) -> Result<f64> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    with_peer(0.0, |end, to| {
        let (ranges, start) = (ranges(end)?, Instant::now());
        let writers =
            ranges.into_iter().map(|it| write_until(end.qp.clone(), it, to, start + span));
        let counts = runtime.block_on(async { JoinSet::from_iter(writers).join_all().await });
        let writes = counts.into_iter().sum::<Result<f64>>()?;
        Ok(gbit(writes * LARGE as f64 / start.elapsed().as_secs_f64()))
    })
}

async fn write_until(qp: Qp, range: SharedRegion, to: RemoteAddr, end: Instant) -> Result<f64> {
    let mut writes = 0.0;
    while Instant::now() < end {
        let posted = qp.submit_async(SendRequest::write(&range, to)).await;
        posted?.wait_async().await?.result()?;
        writes += 1.0;
    }
    Ok(writes)
}
