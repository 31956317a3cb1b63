//! Each call is dropped at each point where it suspends, and nothing may be lost.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use softverbs::SendRequest;
use softverbs::{Access, CmEventKind, ConnParam, ErrorKind, PortSpace, QpCap, QpInit, QpType};
use tokio::time::{sleep, timeout};

use crate::{End, PATIENCE, connected, everywhere, listen, small};

/// This is more than the number of points at which any call here can be cancelled.
const POINTS: usize = 12;

/// Runs `call` up to `point`, and drops it there unless it has ended.
///
/// The even points are where it has just suspended. The odd ones are where it has been woken, and
/// not yet polled.
async fn up_to<T>(point: usize, call: impl Future<Output = T>) -> Option<T> {
    let (mut call, mut left) = (pin!(call), point);
    poll_fn(|task| {
        if left == usize::MAX {
            return Poll::Ready(None);
        }
        match call.as_mut().poll(task) {
            Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
            Poll::Pending if left == 0 => Poll::Ready(None),
            Poll::Pending => {
                left = left.wrapping_sub(2);
                Poll::Pending
            }
        }
    })
    .await
}

fn points() -> impl Iterator<Item = usize> {
    (0..POINTS).cycle()
}

#[test]
fn a_cancelled_wait_takes_no_completion() {
    everywhere(async |client, server| {
        let (near, far) = End::on(&client)?.joined(End::on(&server)?)?;
        let pool = far.pd.alloc_pool(1, 8)?;
        assert!(up_to(0, far.cq.wait_async()).await.is_none());
        for (tag, point) in (0..48).zip(points()) {
            far.qp.post_recv(tag, pool.get()?)?;
            let qp = near.qp.clone();
            let sender = tokio::spawn(async move {
                sleep(Duration::from_millis(2)).await;
                qp.post_send(SendRequest::send(())).unwrap();
            });
            let done = match up_to(point, far.cq.wait_async()).await {
                Some(done) => done?,
                None => far.cq.wait_async().await?,
            };
            assert_eq!(done.tag(), tag);
            sender.await.unwrap();
        }
        assert!(far.cq.poll()?.is_none() && pool.available() == 1);
        Ok(())
    });
}

#[test]
fn a_cancelled_receive_takes_no_message() {
    everywhere(async |client, server| {
        let (near, far) = connected(&client, &server).await?;
        assert!(up_to(0, far.recv_async()).await.is_none());
        let sender = tokio::spawn(async move {
            for n in 0..60 {
                sleep(Duration::from_millis(1)).await;
                near.send_async([n]).await?;
            }
            Ok(())
        });
        let mut got = Vec::new();
        for point in points() {
            match up_to(point, far.recv_async()).await {
                Some(Ok(message)) => got.extend(message),
                Some(Err(error)) if error.kind() == ErrorKind::Disconnected => break,
                Some(Err(error)) => return Err(error),
                None => {}
            }
        }
        assert_eq!(got, Vec::from_iter(0..60));
        sender.await.unwrap()
    });
}

#[test]
fn a_cancelled_send_goes_out_once_and_in_order_or_not_at_all() {
    everywhere(async |client, server| {
        let (near, far) = connected(&client, &server).await?;
        // These sends use up both receives, so the third is certain to be cancelled in flight.
        near.send_async([0; 64]).await?;
        near.send_async([1; 64]).await?;
        tokio::task::yield_now().await;
        assert!(up_to(0, near.send_async([2; 64])).await.is_none());
        // The receiver is slow, so that sends have to wait for room.
        let receiver = tokio::spawn(async move {
            let mut got = Vec::new();
            while let Ok(message) = far.recv_async().await {
                assert_eq!(message, [message[0]; 64]);
                got.push(message[0]);
                sleep(Duration::from_millis(2)).await;
            }
            got
        });
        let mut confirmed = vec![0, 1, 2];
        for (n, point) in (3..96).zip(points()) {
            confirmed.extend(up_to(point, near.send_async([n; 64])).await.transpose()?.map(|()| n));
        }
        near.send_async([255; 64]).await?;
        drop(near);
        let got = receiver.await.unwrap();
        assert!(got.is_sorted_by(|a, b| a < b) && got.ends_with(&[255]), "{got:?}");
        assert!(confirmed.iter().all(|n| got.contains(n)), "{confirmed:?} against {got:?}");
        Ok(())
    });
}

#[test]
fn the_answer_to_a_cancelled_request_reaches_no_later_one() {
    everywhere(async |client, server| {
        let (near, far) = connected(&client, &server).await?;
        let memory = far.pd().alloc_shared(512, Access::READ_WRITE_ATOMIC)?;
        memory.write(256, [7; 256])?;
        let (counter, scratch) = (memory.remote(), memory.remote().offset(8));
        let (sevens, pool) = (counter.offset(256), near.pd().alloc_pool(1, 8)?);
        let mut count = 0;
        for point in 0..POINTS {
            let mut into = [0; 200];
            up_to(point, near.read_async(&mut into, sevens)).await.transpose()?;
            assert!(into.is_sorted_by(|a, b| a >= b) && into.iter().all(|n| [0, 7].contains(n)));
            assert_eq!(near.fetch_add_async(counter, 0).await?, count);

            let added = up_to(point, near.fetch_add_async(counter, 1)).await.transpose()?;
            let now = near.fetch_add_async(counter, 0).await?;
            assert!(now == count + 1 || (now == count && added.is_none()));
            count = now;

            let fill = point as u8 + 1;
            up_to(point, near.write_async([fill; 200], scratch)).await.transpose()?;
            up_to(point, near.execute_async(SendRequest::read(pool.get()?, sevens))).await;
            near.read_async(&mut into, scratch).await?;
            assert!(into.is_sorted_by(|a, b| a >= b) && into[0] <= fill, "{into:?}");
            assert_eq!(pool.available(), 1, "the buffer is back");
        }
        Ok(())
    });
}

#[test]
fn the_failure_of_a_cancelled_request_is_reported_by_the_next() {
    everywhere(async |client, server| {
        let (near, far) = connected(&client, &server).await?;
        let local_only = far.pd().alloc_shared(8, Access::LOCAL_WRITE)?;
        tokio::task::yield_now().await;
        up_to(0, near.write_async([1], local_only.remote())).await;
        let error = near.send_async("next").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Disconnected);
        assert!(error.explanation().contains("REM_ACCESS_ERR"), "{error}");
        Ok(())
    });
}

#[test]
fn a_cancelled_accept_loses_neither_the_peer_nor_its_message() {
    everywhere(async |client, server| {
        let listener = listen(&server)?;
        let addr = listener.local_addr();
        for point in 0..POINTS {
            let client = client.clone();
            let peer = tokio::spawn(async move {
                let near = client.connect_with_async(addr, small()).await?;
                near.send_async([point as u8]).await.map(|()| near)
            });
            let far = match up_to(point, listener.accept_async()).await {
                Some(far) => far?,
                None => listener.accept_async().await?,
            };
            assert_eq!(far.recv_async().await?, [point as u8]);
            peer.await.unwrap()?;
        }
        Ok(())
    });
}

#[test]
fn what_a_cancelled_accept_leaves_wakes_another() {
    everywhere(async |client, server| {
        let listener = Arc::new(listen(&server)?);
        let (events, end) = (client.create_event_channel()?, End::on(&client)?);
        let id = events.create_id(PortSpace::Tcp)?;
        id.resolve_addr(None, listener.local_addr(), PATIENCE)?;
        events.wait_async().await?;
        id.resolve_route(PATIENCE)?;
        events.wait_async().await?;
        id.create_qp(&end.pd, &QpInit::new(QpType::Rc, &end.cq, QpCap::new(1, 1)))?;
        id.connect(&ConnParam::new())?;
        // The peer confirms only when it takes its next event.
        let mut first = Box::pin(listener.accept_async());
        assert!(timeout(Duration::from_millis(100), &mut first).await.is_err());
        let second = listener.clone();
        let second = tokio::spawn(async move { second.accept_async().await });
        sleep(Duration::from_millis(30)).await;
        drop(first);
        events.wait_async().await?.require(CmEventKind::ESTABLISHED)?;
        assert_eq!(second.await.unwrap()?.peer_addr(), id.local_addr()?);
        Ok(())
    });
}

#[test]
fn a_cancelled_connect_leaves_the_listener_serving() {
    everywhere(async |client, server| {
        let listener = listen(&server)?;
        let addr = listener.local_addr();
        let serving = tokio::spawn(async move {
            loop {
                match listener.accept_async().await?.recv_async().await {
                    Err(error) if error.kind() == ErrorKind::Disconnected => {}
                    message => return message,
                }
            }
        });
        for point in 0..POINTS {
            up_to(point, client.connect_with_async(addr, small())).await.transpose()?;
        }
        let near = client.connect_with_async(addr, small()).await?;
        near.send_async("last").await?;
        assert_eq!(serving.await.unwrap()?, b"last");
        Ok(())
    });
}
