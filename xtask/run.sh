#!/usr/bin/env bash
# Runs the GPU suites from the folder that `cargo xtask` lays out around this script:
#
#   commit            what was built
#   test-classes.txt  the tests that run alone, get longer, or are left out
#   programs/         tests/*, examples/*, bench, demo and libpython_host.so; in a bundle, programs.tar.xz
#   peers/            the Python benchmark peers
#   minilm/           all-MiniLM-L6-v2, with f16 weights
#
# It is a shell script because GPU hosts often have neither cargo nor a network.
set -uo pipefail
shopt -s nullglob

usage() {
  cat >&2 <<'END'
usage: run.sh {test|bench|sanitize|demo} [FILTER] --out DIR [OPTIONS]

  FILTER          comma-separated substrings of test or case names
  --out DIR       the folder for the result files
  --jobs N        tests that run at once (default: half the cores, at most 8)
  --time-limit S  seconds for each process (default: test 60, sanitize 180, bench 300, demo 120)
  --show-output   keep the output of passing tests too
  --no-peers      leave the Python peers out of bench
  --peers LIST    measure only these comma-separated variants of the peers, opt-in ones too
  --optimized     bench only the cases with that variant, and only torch-compile-graph beside them
  --tune          bench only the variant optimized, with no peers, and keep its reports
  --profile       add the time of each node of an optimised step to the reports, and keep them
END
  die "$1"
}

die() {
  echo "run.sh: $1" >&2
  exit 2
}

parse_arguments() {
  suite=${1-} filter='' out='' show_output=false peers=true variants='' listing=--list
  jobs=$((($(nproc) + 1) / 2))
  ((jobs <= 8)) || jobs=8
  case $suite in
    test) limit=60 ;;
    sanitize) limit=180 ;;
    bench) limit=300 ;;
    demo) limit=120 ;;
    *) usage "name a suite first" ;;
  esac
  shift
  while (($#)); do
    case $1 in
      --out | --jobs | --time-limit | --peers)
        (($# > 1)) || usage "$1 needs a value"
        case $1 in
          --out) out=$2 ;;
          --jobs) jobs=$2 ;;
          --time-limit) limit=$2 ;;
          --peers) variants=$2 ;;
        esac
        shift
        ;;
      --show-output) show_output=true ;;
      --no-peers) peers=false ;;
      --optimized) listing=--list-optimized variants=${variants:-torch-compile-graph} ;;
      --tune)
        listing=--list-optimized peers=false show_output=true
        export BENCH_ONLY_OPTIMIZED=1
        ;;
      --profile)
        show_output=true
        export BENCH_PROFILE=1
        ;;
      -*) usage "unknown option $1" ;;
      *) filter+=,$1 ;;
    esac
    shift
  done
  [[ -n $out ]] || usage "--out is required"
  [[ $jobs =~ ^[1-9][0-9]*$ && $limit =~ ^[1-9][0-9]*$ ]] ||
    usage "--jobs and --time-limit take a positive whole number"
  read -ra patterns <<<"${filter//,/ }"
  [[ $suite == bench || (-z $variants && $listing == --list) ]] ||
    usage "--peers, --optimized and --tune are for bench"
  [[ $suite != demo || ${#patterns[@]} == 0 ]] || usage "demo takes no filter"
}

prepare() {
  here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
  commit=$(cat "$here/commit") || die "run the copy that \`cargo xtask bundle\` writes"
  mkdir -p "$out" || die "cannot create $out"
  scratch=$(mktemp -d) || die "cannot create a temporary folder"
  trap 'rm -rf "$scratch"' EXIT
  trap 'stop_jobs; exit 130' INT TERM
  : >"$scratch/passed"
  : >"$scratch/failed"
  : >"$scratch/failures"

  programs=$here/programs
  if [[ -f $here/programs.tar.xz ]]; then
    tar -xJf "$here/programs.tar.xz" --no-same-owner -C "$scratch" || die "cannot unpack the programs"
    programs=$scratch/programs
  fi
  [[ ! -f $programs/libpython_host.so ]] || export PYTHON_HOST_LIBRARY=$programs/libpython_host.so
  [[ ! -d $here/minilm ]] || export MINILM_DIR=$here/minilm
  if [[ -f $here/minilm/model.safetensors.xz ]]; then
    export MINILM_DIR=$scratch/minilm
    cp -r "$here/minilm" "$MINILM_DIR" || die "cannot copy the weights"
    xz --decompress --threads=0 "$MINILM_DIR/model.safetensors.xz" || die "cannot unpack the weights"
  fi

  local visible=${CUDA_VISIBLE_DEVICES:-0} found
  found=$(nvidia-smi --id="${visible%%,*}" --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null) ||
    found='none, none'
  gpu=${found%, *} driver=${found##*, }
}

# kill_tree PID: kills the process, its descendants and their process groups. The groups hold the
# orphans, and the descendants include those that left the group, as a sanitizer's may.
kill_tree() {
  local child
  # Stopped first, so that it starts nothing more.
  if kill -STOP "$1" 2>/dev/null; then
    while IFS=/ read -r _ _ child _; do
      kill_tree "$child"
    done < <(grep -lsx "PPid:[[:space:]]*$1" /proc/[0-9]*/status)
  fi
  kill -KILL -- "$1" "-$1" 2>/dev/null
}

stop_jobs() {
  local pid
  [[ -z ${running-} ]] || kill_tree "$running"
  for pid in $(jobs -p); do kill "$pid" 2>/dev/null; done
  wait
}

# start_report FILE
start_report() {
  report=$out/$1
  printf 'commit: %s\ngpu: %s\ndriver: %s\n' "$commit" "$gpu" "$driver" | tee "$report" ||
    die "cannot write $report"
}

say() { echo "$1" | tee -a "$report"; }

# Failures are printed last, where a truncated log still shows them.
finish_report() {
  local passed failed
  passed=$(wc -l <"$scratch/passed") failed=$(wc -l <"$scratch/failed")
  cat "$scratch/failures"
  sort "$scratch/failed" | sed 's/^/failed: /' | tee -a "$report"
  say "$passed passed, $failed failed"
  ((failed == 0 && passed > 0))
}

# record NAME PROBLEM [LOG]: no problem means a pass. The report grows as results come in, so a run
# that is cut short keeps what it had.
record() {
  local name=$1 problem=$2 log=${3:-/dev/null} entry=$scratch/entry.$BASHPID
  if [[ -z $problem ]]; then
    echo "$name" >>"$scratch/passed"
    echo "ok     $name (${elapsed:-0} s)" | tee "$entry"
  else
    echo "$name" >>"$scratch/failed"
    echo "FAILED $name: $problem" | tee "$entry"
    [[ ! -s $log ]] ||
      printf -- '---- %s\n%s\n' "$name" "$(excerpt "$log" 40 | cut -c1-400)" >>"$scratch/failures"
  fi
  if [[ -n $problem ]] || $show_output; then
    excerpt "$log" 1000 | cut -c1-4000 | sed 's/^/    /' >>"$entry"
  fi
  # One write, so that entries of concurrent tests do not mix.
  cat "$entry" >>"$report"
}

# excerpt FILE LINES: both ends, since a sanitizer's first error and a panic's last words matter most.
excerpt() {
  awk -v half=$(($2 / 2)) '
    NF && ++n <= half { print; next }
    NF { last[n % half] = $0 }
    END {
      if (n > 2 * half) print "[" n - 2 * half " lines left out]"
      for (i = (n > 2 * half ? n - half : half) + 1; i <= n; i++) print last[i % half]
    }' "$1"
}

# limited LOG COMMAND...: sets `problem` and `elapsed`. What the command starts ends with it.
limited() {
  local log=$1 start=$SECONDS running late status
  shift
  {
    setsid "$@" </dev/null >"$log" 2>&1 &
    running=$!
    # Not `timeout COMMAND`: once the command is dead, its descendants cannot be told from others.
    # In the background, because a trap does not interrupt a foreground command.
    timeout "$limit" tail --pid="$running" --sleep-interval=0.05 -f /dev/null &
    wait $!
    late=$?
    kill_tree "$running"
    wait "$running"
    status=$?
  } 2>/dev/null
  elapsed=$((SECONDS - start))
  if ((late == 124)); then
    problem="no result within $limit s"
  elif ((status == 0)); then
    problem=''
  elif ((status > 128 && status < 160)); then
    problem="killed by SIG$(kill -l "$status")"
  else
    problem="exit status $status"
  fi
}

# select_names NAME...: sets `selected`. A pattern that matches nothing is a failure.
select_names() {
  local name pattern hit
  local -A used=()
  selected=()
  for name; do
    hit=$((${#patterns[@]} == 0))
    for pattern in "${patterns[@]}"; do
      [[ $name != *"$pattern"* ]] || { hit=1; used[$pattern]=1; }
    done
    ((hit == 0)) || selected+=("$name")
  done
  for pattern in "${patterns[@]}"; do
    [[ -n ${used[$pattern]-} ]] || record "filter $pattern" "matches nothing"
  done
  (($# > 0 || ${#patterns[@]} > 0)) || record "$suite" "nothing to run"
}

# list_names PROGRAM SED-SCRIPT ARGUMENTS...: appends to `names`.
list_names() {
  local program=$1 script=$2
  shift 2
  limited "$scratch/list" "$program" "$@"
  if [[ -n $problem ]]; then
    record "${program##*/} --list" "$problem" "$scratch/list"
  else
    mapfile -t -O "${#names[@]}" names < <(sed -n "$script" "$scratch/list")
  fi
}

# classify NAME...: sets `reasons[CLASS NAME]` from test-classes.txt. An entry that matches no name is a
# failure, unless none of its target's tests is here.
classify() {
  local line class='' reason entry target name is_here is_used
  local heading='^(alone|longer|unsanitized|no-gpu): (.+)$' indented='^ +([^ ]+::[^ ]*)$'
  [[ -f $here/test-classes.txt ]] || die "test-classes.txt is missing"
  while IFS= read -r line || [[ -n $line ]]; do
    if [[ $line =~ $heading ]]; then
      class=${BASH_REMATCH[1]} reason=${BASH_REMATCH[2]}
    elif [[ -n $class && $line =~ $indented ]]; then
      entry=${BASH_REMATCH[1]} is_here=false is_used=false
      target=${entry%%::*}
      for name; do
        # Each example is a target of its own.
        [[ $name == "$target"::* && $target != example ]] && is_here=true
        if [[ $name == "$entry" || ($entry == *:: && $name == "$entry"*) ]]; then
          reasons[$class $name]=$reason is_used=true
        fi
      done
      if $is_here && ! $is_used; then record "test-classes.txt $entry" "matches no test"; fi
    elif [[ -n $line && $line != '#'* ]]; then
      die "test-classes.txt: neither \`CLASS: REASON\` nor an entry under one: $line"
    fi
  done <"$here/test-classes.txt"
}

# run_test NAME, where NAME is TARGET::TEST or example::EXAMPLE. Always a job of run_tests.
run_test() {
  local target=${1%%::*} name=${1#*::} log=$scratch/log.$BASHPID limit=$limit entry
  [[ -z ${reasons[longer $1]-} ]] || limit=$((limit + 60))
  trap 'stop_jobs; exit' TERM
  if [[ $target == example ]]; then
    limited "$log" "${wrapper[@]}" "$programs/examples/$name"
  else
    limited "$log" "${wrapper[@]}" "$programs/tests/$target" --ignored --exact "$name" --nocapture
    [[ -n $problem ]] || grep -aq 'test result: ok\. 1 passed' "$log" || problem="ended without a result"
  fi
  if [[ $suite == sanitize && -n $problem ]] && ((most > 1)); then
    # memcheck faults in conditional nodes while another process uses the GPU.
    say "again  $1, alone: $problem beside others"
    entry=$(excerpt "$log" 12 | cut -c1-400 | sed 's/^/    /')
    echo "$entry" >>"$report"
    echo "$1" >>"$scratch/again"
  else
    record "$1" "$problem" "$log"
  fi
}

# run_tests JOBS NAME...
run_tests() {
  local most=$1 name
  shift
  for name; do
    while (($(jobs -pr | wc -l) >= most)); do wait -n; done
    run_test "$name" &
  done
  wait
}

# expose_library FILE PACKAGE: sets `found` to the file that programs will load. If the system has
# none, that is the Python package's, whose folder also holds the libraries that it loads in turn.
expose_library() {
  local folder folders
  IFS=: read -ra folders <<<"${LD_LIBRARY_PATH-}"
  for folder in "${folders[@]}"; do
    found=$folder/$1
    [[ ! -f $found ]] || return 0
  done
  found=$(PATH=$PATH:/sbin ldconfig -p 2>/dev/null | awk -v file="$1" '$1 == file { print $NF; exit }')
  [[ ! -f $found ]] || return 0
  folder=$(python3 -c "import $2 as package; print(list(package.__path__)[0])" 2>/dev/null)/lib
  found=$folder/$1
  [[ -f $found ]] && export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
}

expose_libraries() {
  local found
  expose_library libcudnn.so.9 nvidia.cudnn
  expose_library libnccl.so.2 nvidia.nccl || return 0
  # Where cudarc loads NCCL at run time it looks for libnccl.so, which most hosts lack.
  mkdir "$scratch/lib" && ln -s "$(realpath "$found")" "$scratch/lib/libnccl.so"
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$scratch/lib
}

test_suite() {
  local program name reason names=() runnable=() shared=() alone=()
  local -A reasons=()
  wrapper=()
  if [[ $suite == sanitize ]]; then
    command -v compute-sanitizer >/dev/null || die "compute-sanitizer is not on the PATH"
    # Tests provoke driver errors on purpose, so only bad memory accesses count.
    # Blocking launches make its false faults in conditional nodes rarer.
    wrapper=(env CUDA_LAUNCH_BLOCKING=1 compute-sanitizer --tool memcheck --error-exitcode 99 --report-api-errors no
      --target-processes all --launch-timeout "$limit")
    start_report sanitize.txt
  else
    start_report tests.txt
  fi

  expose_libraries
  for program in "$programs"/tests/*; do
    list_names "$program" "s/^\(.*\): test$/${program##*/}::\1/p" --list --ignored
  done
  for program in "$programs"/examples/*; do names+=("example::${program##*/}"); done
  classify "${names[@]}"
  for name in "${names[@]}"; do [[ -n ${reasons[no-gpu $name]-} ]] || runnable+=("$name"); done
  select_names "${runnable[@]}"
  for name in "${selected[@]}"; do
    reason=${reasons[unsanitized $name]-${reasons[alone $name]-}}
    if [[ $suite == sanitize && -n $reason ]]; then
      say "left out $name: $reason"
    elif [[ -n ${reasons[alone $name]-} ]]; then
      alone+=("$name")
    else
      shared+=("$name")
    fi
  done
  run_tests "$jobs" "${shared[@]}"
  [[ ! -f $scratch/again ]] || mapfile -t -O "${#alone[@]}" alone <"$scratch/again"
  run_tests 1 "${alone[@]}"
  finish_report
}

# measure KIND NAME COMMAND...: moves the command's JSON lines into bench.jsonl.
measure() {
  local kind=$1 name=$2 log=$scratch/log
  shift 2
  limited "$log" "$@"
  # Libraries print JSON of their own, as PyTorch's autotuner does.
  grep -aE '^\{"(case|peer)":.*\}$' "$log" | tee -a "$results"
  [[ -z $problem ]] || printf '{"%s": "%s", "error": "%s"}\n' "$kind" "$name" "$problem" >>"$results"
  record "$name" "$problem" "$log"
}

bench_suite() {
  local name peer names=() results=$out/bench.jsonl
  [[ -f $programs/bench ]] || die "this bundle was built without bench"
  start_report bench.txt
  printf '{"commit": "%s", "gpu": "%s", "driver": "%s"}\n' "$commit" "$gpu" "$driver" >"$results"
  list_names "$programs/bench" p "$listing"
  select_names "${names[@]}"
  # One process at a time: timings must not overlap, and a fault must not spoil the next case.
  for name in "${selected[@]}"; do measure case "$name" "$programs/bench" "$name"; done
  if $peers && ((${#selected[@]})); then
    export PEER_VARIANTS=$variants PEER_TIME_LIMIT=$limit
    for peer in "$here"/peers/*_peer.py; do
      if command -v python3 >/dev/null; then
        # Only what we measured ourselves: a peer's figure alone compares with nothing.
        measure peer "${peer##*/}" python3 -B -u "$peer" "$(IFS=,; echo "${selected[*]}")"
      else
        printf '{"peer": "%s", "missing": "python3"}\n' "${peer##*/}" | tee -a "$results"
      fi
    done
  fi
  finish_report
}

demo_suite() {
  [[ -f $programs/demo ]] || die "this bundle was built without the demo"
  [[ -n ${MINILM_DIR-} ]] || die "this bundle has no weights: set MINILM_DIR to a folder with them"
  start_report demo.txt
  limited "$scratch/log" "$programs/demo" --device gpu
  tee -a "$report" <"$scratch/log"
  record demo "$problem"
  finish_report
}

parse_arguments "$@"
prepare
case $suite in
  test | sanitize) test_suite ;;
  bench) bench_suite ;;
  demo) demo_suite ;;
esac
