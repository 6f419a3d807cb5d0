// The work is waiting on servers, and passing tasks between threads would cost more than it gains.
#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    sandpool::main().await
}
