//! Collects the buffers and communicators that this thread's capture opens.

use std::cell::RefCell;

use rustc_hash::FxHashSet;

use crate::driver::StreamRef;
use crate::memory::Identity;
use crate::order::Lane;
use crate::own::{Activity, Owner, user_object};
use crate::{Access, CaptureError, Error, Result};

/// What a capture's segment has to hold.
#[derive(Clone, Default)]
pub(crate) struct Uses {
    pub(crate) accesses: Vec<Access>,
    pub(crate) owners: Vec<Owner>,
}

#[derive(Default)]
struct Declared {
    capture_id: Option<u64>,
    uses: Uses,
    seen: FxHashSet<Identity>,
    has_stray_work: bool,
    has_refused: bool,
}

thread_local! {
    static DECLARED: RefCell<Declared> = RefCell::default();
}

/// `None` unless this thread is capturing.
fn with<R>(access: impl FnOnce(&mut Declared) -> R) -> Option<R> {
    if Activity::current() != Activity::Capturing {
        return None;
    }
    DECLARED
        .try_with(|declared| access(&mut declared.borrow_mut()))
        .ok()
}

pub(crate) fn start(capture_id: Option<u64>) {
    // A thread that is exiting has no list. It cannot open buffers, and `finish` fails.
    let _ = DECLARED.try_with(|declared| declared.borrow_mut().capture_id = capture_id);
}

impl Declared {
    fn check(&self) -> Result<()> {
        match (self.has_stray_work, self.has_refused) {
            (true, _) => Err(CaptureError::StrayWork.into()),
            (_, true) => Err(CaptureError::OtherStream.into()),
            _ => Ok(()),
        }
    }
}

pub(crate) fn has_any() -> bool {
    with(|declared| !declared.uses.accesses.is_empty()).unwrap_or(false)
}

pub(crate) fn so_far() -> Result<Uses> {
    with(|declared| declared.check().map(|()| declared.uses.clone()))
        .ok_or(CaptureError::InDestructor)?
}

pub(crate) fn finish() -> Result<Uses> {
    let declared = with(std::mem::take).ok_or(CaptureError::InDestructor)?;
    declared.check().map(|()| declared.uses)
}

/// Adds `access` to this thread's capture, if it has one.
pub(crate) fn declare(access: &Access) {
    with(|declared| {
        if declared.seen.insert(access.identity()) {
            declared.uses.accesses.push(access.clone());
        }
    });
}

/// Has this thread's capture, if it has one, keep `owner`.
#[cfg(feature = "nccl")]
pub(crate) fn keep(owner: &Owner) {
    with(|Declared { uses, .. }| {
        if !uses.owners.iter().any(|kept| kept.id() == owner.id()) {
            uses.owners.push(owner.clone());
        }
    });
}

/// Fails this thread's capture, if it has one, because work that it should hold has run instead.
pub(crate) fn note_stray_work() {
    with(|declared| declared.has_stray_work = true);
}

/// What becomes of work that is put on a stream now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamMode {
    Eager,
    Recorded,
}

/// If `lane` is being captured, makes that capture's graph own `accesses`.
pub(crate) fn declare_if_captured(lane: &Lane, accesses: &[Access]) -> Result<StreamMode> {
    let stream = StreamRef::of(lane.stream());
    if Activity::current() == Activity::Capturing {
        let id = stream.capture_id()?;
        if id.is_some() && with(|declared| declared.capture_id) == Some(id) {
            accesses.iter().for_each(declare);
            return Ok(StreamMode::Recorded);
        }
        if !Activity::ask_capture_to_end() {
            // The closure may ignore the error, and the capture would then lack that work.
            with(|declared| declared.has_refused = true);
            return Err(CaptureError::OtherStream.into());
        }
    }
    // Inside `call`, no capture of ours can be open on the stream, so any other is foreign.
    lane.call(|stream| match stream.is_capturing()? {
        false => Ok::<_, Error>(StreamMode::Eager),
        true => {
            stream.attach(&user_object(accesses.to_vec())?)?;
            Ok(StreamMode::Recorded)
        }
    })
}
