# Stores standard input as $part in the folder $state. With the last part, writes the $ticket to run the command.
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
trap { [Console]::Error.WriteLine($_.Exception.GetBaseException().Message); exit 1 }
$null = [IO.Directory]::CreateDirectory($state)
$new, $stored = [IO.Path]::Combine($state, "new.$PID"), [IO.Path]::Combine($state, $part)
[IO.File]::WriteAllText($new, [Console]::In.ReadToEnd())
if (-not [IO.File]::Exists($stored)) {
    try { [IO.File]::Move($new, $stored) } catch { if (-not [IO.File]::Exists($stored)) { throw } }
}
if ($ticket) {
    [IO.File]::WriteAllText([IO.Path]::Combine($state, "ticket.$ticket"), '')
}
