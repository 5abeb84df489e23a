# Runs a command as a named stage, and prints how long it took.
stage() {
    local began=$SECONDS
    echo "=== $1"
    "${@:2}"
    echo "=== $1 took $((SECONDS - began)) s"
}
