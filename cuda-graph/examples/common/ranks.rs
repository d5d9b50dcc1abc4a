//! Runs a program as several NCCL ranks, a process each, and ends them all if one fails.
//!
//! Without `RANK` in its environment, the process starts a copy of itself for each rank on this
//! machine. With it, the process is one rank, and needs all of these:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `RANK`, `WORLD_SIZE` | which rank this is, from 0, and how many there are |
//! | `LOCAL_RANK` | its GPU on its machine |
//! | `MASTER_ADDR`, `MASTER_PORT` | where rank 0 listens, and the others connect |
//!
//! NCCL waits for ever for a rank that has gone. So each rank keeps a TCP connection to rank 0, and
//! a watchdog thread that ends the process when any rank fails. Like NCCL's own, these connections
//! are not authenticated: use them on a network that you trust.
#![allow(unsafe_code)]
#![allow(dead_code, reason = "no program uses all of it")]

use std::ffi::{OsString, c_int, c_ulong};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command, Stdio};
use std::str::FromStr;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{env, thread};

use cuda_graph::BoxError;
use cuda_graph::cudarc::driver::CudaContext;
#[cfg(feature = "nccl")]
use cuda_graph::cudarc::{driver::CudaStream, nccl};

/// Tells rank 0 that its standard input is the socket to listen on. The launcher binds it, so that
/// nothing else can take the port between its choice and its use.
const INHERITED_LISTENER: &str = "RANKS_LISTEN_ON_STDIN";
const POLL: Duration = Duration::from_millis(10);
const MAX_RANKS: usize = 4096;
const MAX_LINE_BYTES: u64 = 1 << 16;

unsafe extern "C" {
    safe fn _exit(status: c_int) -> !;
    fn prctl(option: c_int, ...) -> c_int;
}

/// How to start the ranks, and how long to wait for them.
#[derive(Clone, Debug)]
pub struct Options {
    /// How many ranks to start. By default one for each GPU, and at least two.
    pub ranks: Option<usize>,
    /// How long a rank may take to arrive, and from one [`Rank::progress`] to the next.
    pub time_limit: Duration,
    /// The arguments of each rank's process. By default this process's own.
    pub child_arguments: Vec<OsString>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ranks: None,
            time_limit: Duration::from_secs(60),
            child_arguments: env::args_os().skip(1).collect(),
        }
    }
}

impl Options {
    /// The defaults, and the number of ranks from `--ranks N` on the command line.
    pub fn from_arguments() -> Result<Self, BoxError> {
        const USAGE: &str = "the only option is `--ranks N`, to start N ranks on this machine";
        let mut options = Self::default();
        options.ranks = match &options.child_arguments[..] {
            [] => None,
            [flag, count] if flag == "--ranks" => {
                Some(count.to_string_lossy().parse().map_err(|_| USAGE)?)
            }
            _ => return Err(USAGE.into()),
        };
        Ok(options)
    }
}

/// Calls `work` on every rank, and returns once all have finished.
///
/// In a rank, this returns an error only if the ranks could not meet. Any later failure, on any
/// rank, is printed and ends the process with status 1.
pub fn run(
    options: &Options,
    work: impl FnOnce(&Rank) -> Result<(), BoxError>,
) -> Result<(), BoxError> {
    if options.time_limit.is_zero() {
        return Err("the time limit must be more than zero".into());
    }
    if env::var_os("RANK").is_none() {
        return launch(options);
    }
    let rank = Rank::join(options.time_limit)?;
    let event = match catch_unwind(AssertUnwindSafe(|| work(&rank))) {
        Ok(Ok(())) => Event::Wait(FINISH),
        Ok(Err(error)) => Event::Failed(error.to_string()),
        Err(_) => Event::Failed("it panicked".into()),
    };
    rank.ask(event).map(drop)
}

/// This process's place among the ranks.
#[derive(Debug)]
pub struct Rank {
    /// Which rank this is, from 0.
    pub index: usize,
    /// How many ranks there are.
    pub count: usize,
    /// The ordinal of its GPU.
    pub device: usize,
    events: Sender<Event>,
    answers: Receiver<Vec<u8>>,
}

impl Rank {
    /// Makes a communicator of all the ranks, each of which must call this.
    #[cfg(feature = "nccl")]
    pub fn connect(&self, stream: std::sync::Arc<CudaStream>) -> Result<nccl::Comm, BoxError> {
        let explain = |error: nccl::result::NcclError| {
            format!(
                "NCCL could not connect ({:?}): NCCL_DEBUG=WARN says why",
                error.0
            )
        };
        stream.context().bind_to_thread()?;
        let id = self.broadcast(|| {
            // cudarc reports a missing library by panicking.
            let id = catch_unwind(nccl::Id::new)
                .map_err(|_| "NCCL could not be loaded: put libnccl.so on the library path")?;
            let id = id.map_err(explain)?;
            Ok(id.internal().iter().flat_map(|c| c.to_ne_bytes()).collect())
        })?;
        let id = <[u8; 128]>::try_from(id).map_err(|_| "rank 0 sent something else than an id")?;
        let id = nccl::Id::uninit(id.map(|byte| std::ffi::c_char::from_ne_bytes([byte])));
        let comm = nccl::Comm::from_rank(stream, self.index, self.count, id).map_err(explain)?;
        self.progress();
        Ok(comm)
    }

    /// Restarts the time limit.
    pub fn progress(&self) {
        // The watchdog outlives the work.
        let _ = self.events.send(Event::Progress);
    }

    /// Waits until every rank has called this.
    ///
    /// Call it before dropping a communicator. cudarc aborts it, which may cut off data that a
    /// slower rank has yet to receive.
    pub fn barrier(&self) -> Result<(), BoxError> {
        self.ask(Event::Wait(BARRIER)).map(drop)
    }

    /// Calls `make` on rank 0, and returns its bytes, at most a few thousand, on every rank.
    pub fn broadcast(
        &self,
        make: impl FnOnce() -> Result<Vec<u8>, BoxError>,
    ) -> Result<Vec<u8>, BoxError> {
        match self.index {
            0 => self.ask(Event::Broadcast(make()?)),
            _ => self.ask(Event::Progress),
        }
    }

    fn ask(&self, event: Event) -> Result<Vec<u8>, BoxError> {
        self.events.send(event)?;
        Ok(self.answers.recv()?)
    }

    /// Meets the other ranks, and starts the watchdog.
    fn join(limit: Duration) -> Result<Self, BoxError> {
        let (index, count) = (variable("RANK")?, variable("WORLD_SIZE")?);
        if !(1..=MAX_RANKS).contains(&count) {
            return Err(format!("WORLD_SIZE is {count}, but must be 1 to {MAX_RANKS}").into());
        }
        if index >= count {
            return Err(format!("RANK is {index}, but must be below WORLD_SIZE, {count}").into());
        }
        let device = variable("LOCAL_RANK")?;
        let host: String = variable("MASTER_ADDR")?;
        let port = variable::<std::num::NonZeroU16>("MASTER_PORT")?.get();
        let links = match index {
            0 => gather(&listen(&host, port)?, count, limit)?,
            _ => vec![call(&host, port, index, count, limit)?],
        };

        let (events, inbox) = channel();
        let (answer, answers) = channel();
        for link in &links {
            let (peer, events) = (link.peer, events.clone());
            let socket = link.socket.try_clone()?;
            socket.set_read_timeout(Some(limit))?;
            thread::spawn(move || forward(peer, socket, &events));
        }
        let watchdog = Watchdog {
            index,
            limit,
            links,
            inbox,
            answer,
        };
        thread::spawn(move || watchdog.run());
        Ok(Self {
            index,
            count,
            device,
            events,
            answers,
        })
    }
}

fn variable<T: FromStr<Err: std::fmt::Display>>(name: &str) -> Result<T, String> {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    let value = value.ok_or_else(|| {
        format!(
            "{name} is not set: a rank needs RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and \
             MASTER_PORT. Unset RANK to start all the ranks on this machine"
        )
    })?;
    (value.parse()).map_err(|error| format!("{name} cannot be {value:?}: {error}"))
}

// The launcher.

/// Kills the ranks that are still running when it is dropped.
struct Children(Vec<(usize, Child)>);

impl Drop for Children {
    fn drop(&mut self) {
        for (_, child) in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

fn launch(options: &Options) -> Result<(), BoxError> {
    // Without a GPU, the ranks say so when they come to need one.
    let gpus = match cuda_graph::context(0) {
        Ok(_) => usize::try_from(CudaContext::device_count()?)?,
        Err(_) => 1,
    };
    let count = options.ranks.unwrap_or(gpus.max(2));
    if !(1..=MAX_RANKS).contains(&count) {
        return Err(format!("cannot start {count} ranks: give 1 to {MAX_RANKS}").into());
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    let mut listener = Some(OwnedFd::from(listener));
    let mut children = Children(Vec::new());
    for index in 0..count {
        let mut command = Command::new(env::current_exe()?);
        command
            .args(&options.child_arguments)
            .stdin(listener.take().map_or_else(Stdio::null, Stdio::from))
            .env(INHERITED_LISTENER, "1")
            .env("RANK", index.to_string())
            .env("WORLD_SIZE", count.to_string())
            .env("LOCAL_RANK", (index % gpus).to_string())
            .env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string())
            .env("MASTER_PORT", port.to_string())
            .env("NCCL_SOCKET_IFNAME", "lo")
            .env("NCCL_IB_DISABLE", "1")
            .env("NCCL_RAS_ENABLE", "0");
        if count > gpus {
            // NCCL refuses two ranks on one GPU, unless it takes them for separate machines.
            command.env("NCCL_HOSTID", format!("rank{index}"));
        }
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(die_with_parent) };
        children.0.push((index, command.spawn()?));
    }

    let (mut failures, mut first_failure) = (Vec::new(), None);
    // After a failure the others end by themselves, and say why. Only a frozen one is killed.
    let patience = options.time_limit.saturating_mul(2);
    while !children.0.is_empty() && first_failure.is_none_or(|at: Instant| at.elapsed() < patience)
    {
        thread::sleep(POLL);
        for at in (0..children.0.len()).rev() {
            let Some(status) = children.0[at].1.try_wait()? else {
                continue;
            };
            let (index, _) = children.0.remove(at);
            if !status.success() {
                failures.push(format!("rank {index} ended with {status}"));
                first_failure.get_or_insert_with(Instant::now);
            }
        }
    }
    failures.extend((children.0.iter()).map(|(index, _)| format!("rank {index} had to be killed")));
    match failures.is_empty() {
        true => Ok(()),
        false => Err(failures.join("; ").into()),
    }
}

fn die_with_parent() -> io::Result<()> {
    const PR_SET_PDEATHSIG: c_int = 1;
    const SIGKILL: c_ulong = 9;
    // SAFETY: this option takes a signal's number, and no pointer.
    match unsafe { prctl(PR_SET_PDEATHSIG, SIGKILL) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

// The rendezvous. A message is a line: a word, and perhaps a space and more.

const HELLO: &str = "hello";
const START: &str = "start";
const ALIVE: &str = "alive";
const BYTES: &str = "bytes";
const FAILED: &str = "failed";
/// A rank sends one of these when it begins to wait, and rank 0 sends it back once all do.
const BARRIER: &str = "barrier";
const FINISH: &str = "finish";

/// A connection between rank 0 and another rank.
struct Link {
    peer: usize,
    socket: TcpStream,
}

impl Link {
    fn new(peer: usize, socket: TcpStream, limit: Duration) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(limit))?;
        Ok(Self { peer, socket })
    }

    fn send(&self, word: &str, rest: &str) {
        // If the connection is broken, its reader says so.
        let line = format!("{word} {}\n", rest.replace('\n', " "));
        let _ = (&self.socket).write_all(line.as_bytes());
    }
}

/// The next message's word and the rest, or what has become of the sender.
fn receive(reader: impl BufRead) -> Result<(String, String), &'static str> {
    let mut line = String::new();
    match reader.take(MAX_LINE_BYTES).read_line(&mut line) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Err("has been silent for the whole time limit")
        }
        _ => (line.strip_suffix('\n'))
            .and_then(|line| line.split_once(' '))
            .map(|(word, rest)| (word.into(), rest.into()))
            .ok_or("died, or its connection broke"),
    }
}

/// Reads one message byte by byte, so that later ones stay in the socket.
fn receive_one(socket: &TcpStream, limit: Duration) -> Result<(String, String), &'static str> {
    (socket.set_read_timeout(Some(limit))).map_err(|_| "has a broken connection")?;
    receive(BufReader::with_capacity(1, socket))
}

fn listen(host: &str, port: u16) -> Result<TcpListener, BoxError> {
    if env::var_os(INHERITED_LISTENER).is_some() {
        return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    TcpListener::bind((host, port)).map_err(|error| {
        format!("rank 0 cannot listen on {host}:{port} (MASTER_ADDR, MASTER_PORT): {error}").into()
    })
}

/// Rank 0's side: waits for all the others, and tells them to start or why not.
fn gather(listener: &TcpListener, count: usize, limit: Duration) -> Result<Vec<Link>, BoxError> {
    listener.set_nonblocking(true)?;
    let began = Instant::now();
    let mut links = Vec::<Link>::new();
    let problem = loop {
        let mut missing = (1..count).filter(|&rank| links.iter().all(|link| link.peer != rank));
        let Some(missing) = missing.next() else {
            links.iter().for_each(|link| link.send(START, ""));
            return Ok(links);
        };
        if began.elapsed() > limit {
            break format!("rank {missing} did not arrive within {limit:?}");
        }
        let Ok((socket, _)) = listener.accept() else {
            thread::sleep(POLL);
            continue;
        };
        // A connection that is not from a rank, such as a health check, is dropped.
        let Some((peer, its_count)) = read_hello(&socket, limit / 4) else {
            continue;
        };
        let taken = peer == 0 || links.iter().any(|link| link.peer == peer);
        links.push(Link::new(peer, socket, limit)?);
        if its_count != count {
            break format!("WORLD_SIZE is {its_count} on rank {peer}, but {count} on rank 0");
        }
        if taken {
            break format!("two processes have RANK={peer}");
        }
    };
    links.iter().for_each(|link| link.send(FAILED, &problem));
    Err(problem.into())
}

fn read_hello(socket: &TcpStream, limit: Duration) -> Option<(usize, usize)> {
    let (word, rest) = receive_one(socket, limit).ok()?;
    let (peer, count) = rest.split_once(' ')?;
    let (peer, count) = (peer.parse().ok()?, count.parse().ok()?);
    (word == HELLO && peer < count).then_some((peer, count))
}

/// The other ranks' side: tries until rank 0 listens, and waits to be told to start.
fn call(
    host: &str,
    port: u16,
    index: usize,
    count: usize,
    limit: Duration,
) -> Result<Link, BoxError> {
    let addresses: Vec<_> = ((host, port).to_socket_addrs())
        .map_err(|error| format!("MASTER_ADDR cannot be {host:?}: {error}"))?
        .collect();
    let began = Instant::now();
    let socket = loop {
        let connect = |address| TcpStream::connect_timeout(address, limit / 4).ok();
        if let Some(socket) = addresses.iter().find_map(connect) {
            break socket;
        }
        if began.elapsed() > limit {
            return Err(format!("rank 0 did not arrive at {host}:{port} within {limit:?}").into());
        }
        thread::sleep(10 * POLL);
    };
    let link = Link::new(0, socket, limit)?;
    link.send(HELLO, &format!("{index} {count}"));
    // Longer than rank 0 waits, since it knows who is missing.
    match receive_one(&link.socket, limit.saturating_mul(2)) {
        Ok((word, _)) if word == START => Ok(link),
        Ok((word, problem)) if word == FAILED => Err(problem.into()),
        Ok(_) => Err(format!("what listens on {host}:{port} is not rank 0").into()),
        Err(fate) => Err(format!("rank 0 {fate}").into()),
    }
}

// The watchdog.

#[derive(Debug)]
enum Event {
    // From this rank's work.
    Progress,
    Broadcast(Vec<u8>),
    Wait(&'static str),
    Failed(String),
    // From another rank's connection.
    Message(String, String),
    Lost(String),
}

/// Passes a connection's messages to the watchdog, and then its end.
fn forward(peer: usize, socket: TcpStream, events: &Sender<Event>) {
    let mut reader = BufReader::new(socket);
    let fate = loop {
        match receive(&mut reader) {
            Ok((word, rest)) => drop(events.send(Event::Message(word, rest))),
            Err(fate) => break fate,
        }
    };
    let _ = events.send(Event::Lost(format!("rank {peer} {fate}")));
}

struct Watchdog {
    index: usize,
    limit: Duration,
    /// To every other rank on rank 0, and to rank 0 on the others.
    links: Vec<Link>,
    inbox: Receiver<Event>,
    answer: Sender<Vec<u8>>,
}

impl Watchdog {
    fn run(self) {
        if let Err(cause) = self.watch() {
            // One write, so that the ranks' lines do not mix.
            let line = format!("error: rank {} stops: {cause}\n", self.index);
            let _ = io::stderr().write_all(line.as_bytes());
            self.send(FAILED, &cause);
            // Exit handlers would wait for the GPU, where a collective may wait for ever.
            _exit(1);
        }
        for link in &self.links {
            let _ = link.socket.shutdown(std::net::Shutdown::Both);
        }
        let _ = self.answer.send(Vec::new());
    }

    fn send(&self, word: &str, rest: &str) {
        self.links.iter().for_each(|link| link.send(word, rest));
    }

    /// Returns once all the ranks have finished, or with the cause of a failure.
    fn watch(&self) -> Result<(), String> {
        let (index, limit) = (self.index, self.limit);
        // None while this rank waits for the others, whose own watchdogs then keep the time.
        let mut progress = Some(Instant::now());
        let mut heartbeat = Instant::now();
        // On rank 0: what each rank that waits is waiting for.
        let mut waiting = Vec::new();
        loop {
            let mut released = None;
            match self.inbox.recv_timeout(limit / 8) {
                Err(_) => {}
                Ok(Event::Progress) => progress = Some(Instant::now()),
                Ok(Event::Failed(error)) => return Err(format!("rank {index} failed: {error}")),
                Ok(Event::Lost(cause)) => return Err(cause),
                Ok(Event::Broadcast(bytes)) => {
                    let numbers: Vec<_> = bytes.iter().map(u8::to_string).collect();
                    self.send(BYTES, &numbers.join(" "));
                    let _ = self.answer.send(bytes);
                }
                Ok(Event::Wait(word)) => {
                    progress = None;
                    match index {
                        0 => waiting.push(word.to_owned()),
                        _ => self.send(word, ""),
                    }
                }
                Ok(Event::Message(word, rest)) => match word.as_str() {
                    ALIVE => {}
                    FAILED => return Err(rest),
                    BYTES if progress.is_some() => {
                        let bytes = rest.split_whitespace().map(str::parse);
                        let bytes: Result<_, _> = bytes.collect();
                        let _ = (self.answer).send(bytes.map_err(|_| "rank 0 sent bad bytes")?);
                    }
                    BARRIER | FINISH if index == 0 => waiting.push(word),
                    BARRIER | FINISH => released = Some(word),
                    _ => return Err(format!("rank {index} did not expect the message {word:?}")),
                },
            }
            if waiting.iter().any(|word| *word != waiting[0]) {
                return Err("one rank has finished, while another waits at a barrier".into());
            }
            if waiting.len() > self.links.len() {
                self.send(&waiting[0], "");
                released = std::mem::take(&mut waiting).pop();
            }
            match released.as_deref() {
                Some(FINISH) => break,
                Some(_) => {
                    progress = Some(Instant::now());
                    let _ = self.answer.send(Vec::new());
                }
                None => {}
            }
            if progress.is_some_and(|at| at.elapsed() > limit) {
                return Err(format!(
                    "rank {index} made no progress within {limit:?}: it is stuck, or waits for a \
                     rank that is"
                ));
            }
            if heartbeat.elapsed() > limit / 8 {
                self.send(ALIVE, "");
                heartbeat = Instant::now();
            }
        }
        if index == 0 {
            // The others hang up first. A reset from this end could overtake the last message.
            let ends = (self.inbox.iter()).filter(|event| matches!(event, Event::Lost(_)));
            ends.take(self.links.len()).for_each(drop);
        }
        Ok(())
    }
}
