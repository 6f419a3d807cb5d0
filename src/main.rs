fn main() -> std::process::ExitCode {
    sandpool::main()
}
