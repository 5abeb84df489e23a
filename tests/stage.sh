# Runs a command as a named stage, and prints how long it took.
stage() {
    local began=$SECONDS
    echo "=== $1"
    "${@:2}"
    echo "=== $1 took $((SECONDS - began)) s"
}

# Starts a command that gets only the processor time which others leave. The first argument is its
# niceness. One runs at a time, and `finish_background` waits for it and prints its output.
start_background() {
    background_log=$(mktemp)
    # In a process group of its own, so that a failure here can end all of it.
    set -m
    (
        set +m
        renice -n "$1" -p $BASHPID >/dev/null
        "${@:2}"
    ) </dev/null >"$background_log" 2>&1 &
    set +m
    background=$!
    trap 'kill -- -$background 2>/dev/null; rm -f "$background_log"' EXIT
}

finish_background() {
    local status=0
    wait $background || status=$?
    trap - EXIT
    cat "$background_log"
    rm "$background_log"
    return $status
}
