//! NCCL, with no other ranks. A collective is one plain kernel that has the communicator among its
//! arguments.

use std::cell::RefCell;

use crate::{Driver, Kind};

/// Stream, kernel name and arguments.
type Call = (u64, &'static std::ffi::CStr, [u64; 4]);

thread_local! {
    /// The depth of groups, and the calls that wait for their end.
    static GROUP: RefCell<(usize, Vec<Call>)> = RefCell::default();
}

impl Driver {
    fn communicate(&mut self, call: Call) {
        self.objects.check(call.2[3], Kind::Communicator);
        GROUP.with_borrow_mut(|(_, calls)| calls.push(call));
        self.flush_group();
    }

    fn flush_group(&mut self) {
        GROUP.with_borrow_mut(|(depth, calls)| {
            for (stream, name, words) in calls.extract_if(.., |_| *depth == 0) {
                self.launch_own(stream, name, [1; 3], &words);
            }
        });
    }
}

// A collective that fails would fail eagerly too.
infallible_entry_points! {
    fn ncclCommInitAll(driver, comm: &mut u64) { *comm = driver.create_in_context(Kind::Communicator) }
    fn ncclCommAbort(driver, comm: u64) { driver.objects.release(comm, Kind::Communicator) }
    fn ncclAllReduce(driver, from: u64, to: u64, count: u64, _: u32, _: u32, comm: u64, stream: u64) {
        driver.communicate((stream, c"ncclAllReduce", [from, to, count, comm]));
    }
    fn ncclSend(driver, from: u64, count: u64, _: u32, _: i32, comm: u64, stream: u64) {
        driver.communicate((stream, c"ncclSend", [from, 0, count, comm]));
    }
    fn ncclRecv(driver, to: u64, count: u64, _: u32, _: i32, comm: u64, stream: u64) {
        driver.communicate((stream, c"ncclRecv", [0, to, count, comm]));
    }
    fn ncclGroupStart(_) { GROUP.with_borrow_mut(|(depth, _)| *depth += 1) }
    fn ncclGroupEnd(driver) {
        GROUP.with_borrow_mut(|(depth, _)| *depth -= 1);
        driver.flush_group();
    }
}
