# Runs the command in $work if $ticket is unused, or else waits for whoever used it. Then reports.
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
trap { [Console]::Error.WriteLine($_.Exception.GetBaseException().Message); exit 1 }
function Get-Path($name) { [IO.Path]::Combine($state, $name) }
function Exit-Lost($why) { [Console]::Out.WriteLine("sandpool lost $why"); exit }
$hashes = @{ stdout = 'open'; stderr = 'open' }

# It keeps a little more than $limit bytes of a stream. The hash is taken as the stream passes, so it shows any later
# change to the file.
function New-Capture($name, $source) {
    $file = New-Object IO.FileStream (Get-Path $name), 'Create', 'Write', 'Read', 1
    $buffer, $hash = (New-Object byte[] 65536), [Security.Cryptography.SHA256]::Create()
    @{ Name = $name; Source = $source; File = $file; Buffer = $buffer; Hash = $hash; Read = $source.ReadAsync($buffer, 0, 65536) }
}

# Returns whether the stream goes on. A full disk must not stop the command, and the hash will tell of it.
function Step-Capture($capture) {
    $count = $capture.Read.Result
    if ($count -eq 0) {
        $null = $capture.Hash.TransformFinalBlock($capture.Buffer, 0, 0)
        $hashes[$capture.Name] = [BitConverter]::ToString($capture.Hash.Hash).Replace('-', '').ToLower()
        return $false
    }
    $null = $capture.Hash.TransformBlock($capture.Buffer, 0, $count, $null, 0)
    try { if ($capture.File.Position -le [long]$limit) { $capture.File.Write($capture.Buffer, 0, $count) } } catch { }
    $capture.Read = $capture.Source.ReadAsync($capture.Buffer, 0, 65536)
    $true
}

function Save-Streams($stdout, $stderr, $hasEnded) {
    $open = [Collections.ArrayList]@((New-Capture 'stdout' $stdout), (New-Capture 'stderr' $stderr))
    # A child that lives on keeps the streams open, so they get only a few seconds after the command's end.
    $sinceEnd = [Diagnostics.Stopwatch]::StartNew()
    while ($open.Count -and $sinceEnd.ElapsedMilliseconds -lt 3000) {
        $null = [Threading.Tasks.Task]::WaitAny([Threading.Tasks.Task[]]@($open.Read), 50)
        foreach ($capture in @($open)) {
            if ($capture.Read.IsCompleted -and -not (Step-Capture $capture)) { $open.Remove($capture) }
        }
        if (-not (& $hasEnded)) { $sinceEnd.Restart() }
    }
}

function Read-Tail($name) {
    try { $file = [IO.File]::Open((Get-Path $name), 'Open', 'Read', 'ReadWrite') } catch { return , [byte[]]@() }
    $file.Position = [Math]::Max([long]0, $file.Length - 4100)
    , (New-Object IO.BinaryReader $file).ReadBytes(4100)
}

# Windows would pass the agent's pipes on to the command and its children. The agent reports this script's end only
# once those are closed, so a child that lives on would keep the stage from ending.
function Disable-Inheritance {
    if ([Environment]::OSVersion.Platform -ne 'Win32NT') { return }
    $kernel = Add-Type -PassThru -Name Kernel -Namespace Sandpool -MemberDefinition '
        [DllImport("kernel32.dll")] public static extern IntPtr GetStdHandle(int which);
        [DllImport("kernel32.dll")] public static extern bool SetHandleInformation(IntPtr handle, int mask, int flags);'
    foreach ($which in -10, -11, -12) { $null = $kernel::SetHandleInformation($kernel::GetStdHandle($which), 1, 0) }
}

function Invoke-Prepared {
    $parts = [IO.Directory]::GetFiles($state, 'part.*') | Sort-Object | ForEach-Object { [IO.File]::ReadAllText($_) }
    $lines = (-join $parts).Split("`n")
    $program, $words = $lines[0, 1] | ForEach-Object { [Text.Encoding]::UTF8.GetString([Convert]::FromBase64String($_)) }
    $stdin = [Convert]::FromBase64String($lines[2])

    Disable-Inheritance
    [Environment]::CurrentDirectory = $work
    $start = New-Object Diagnostics.ProcessStartInfo
    $start.FileName, $start.Arguments, $start.UseShellExecute = $program, $words, $false
    $start.RedirectStandardInput = $start.RedirectStandardOutput = $start.RedirectStandardError = $true
    try {
        $process = [Diagnostics.Process]::Start($start)
    } catch {
        $message = [Text.Encoding]::UTF8.GetBytes("${program}: $($_.Exception.GetBaseException().Message)`n")
        Save-Streams (New-Object IO.MemoryStream) (New-Object IO.MemoryStream (, $message)) { $true }
        return 127
    }
    # A program need not read its input.
    $feed = $process.StandardInput.BaseStream.WriteAsync($stdin, 0, $stdin.Length)
    $hasEnded = {
        if ($feed.IsCompleted) { try { $process.StandardInput.Close() } catch { } }
        $process.HasExited
    }
    Save-Streams $process.StandardOutput.BaseStream $process.StandardError.BaseStream $hasEnded.GetNewClosure()
    while (-not (& $hasEnded)) { Start-Sleep -Milliseconds 50 }
    $process.ExitCode
}

# The ticket stays locked while the command runs, and the system unlocks it if this script dies.
$lock = $null
while (-not $lock) {
    if (-not [IO.File]::Exists((Get-Path "ticket.$ticket"))) { Exit-Lost 'its files in the guest are gone' }
    try {
        $lock = [IO.File]::Open((Get-Path "ticket.$ticket"), 'Open', 'ReadWrite', 'None')
    } catch [IO.IOException] {
        Start-Sleep -Milliseconds 500
    }
}
if ($lock.Length -eq 0) {
    # Through to the disk, so that a restart cannot undo it.
    $lock.WriteByte(1)
    $lock.Flush($true)
    $code = Invoke-Prepared
    try { [IO.File]::WriteAllText((Get-Path 'code'), "$code $($hashes.stdout) $($hashes.stderr)") } catch { }
} elseif ([IO.File]::Exists((Get-Path 'code'))) {
    $code, $hashes.stdout, $hashes.stderr = [IO.File]::ReadAllText((Get-Path 'code')).Split(' ')
} else {
    Exit-Lost 'the guest has restarted, or the script that ran it was killed'
}

[Console]::Out.WriteLine("sandpool exit $code")
foreach ($stream in 'stdout', 'stderr') { [Console]::Out.WriteLine(".$([Convert]::ToBase64String((Read-Tail $stream)))") }
foreach ($stream in 'stdout', 'stderr') { [Console]::Out.WriteLine(".$($hashes[$stream])") }
if (($fault = Read-Tail 'fault').Length) { [Console]::Out.WriteLine(".$([Convert]::ToBase64String($fault))") }
